"""From a path, a pattern or a URL to the parts of a source, which are fetched side by side."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from mocofast.data.index.cache import note_on_splits
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.progress import Progress
from mocofast.data.readers.folder import ContentKind, choose_contents
from mocofast.data.readers.kinds import (
    ARCHIVE_SUFFIXES,
    PARQUET_SUFFIXES,
    is_image,
    is_pattern,
    splits_among,
)
from mocofast.data.readers.records import Listing, folder_of, stamp_of_all
from mocofast.data.spill import Spill, batched
from mocofast.data.store import LocalStorage, Storage, Version, patiently
from mocofast.errors import UsageError

MOST_EXPANDED = 1_000_000
REQUESTS_AT_ONCE = 16
_LOOSE_IMAGES_IN_A_PART = 256
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


class Part(NamedTuple):
    """One archive or parquet file, or a number of loose images."""

    kind: ContentKind
    folder: str  # As its storage has it, with a slash at the end.
    names: list[str]  # Below the folder.
    version: Version | None = (
        None  # Not for loose images behind a URL: it would take a request each.
    )

    @property
    def path(self) -> str:
        return self.folder + self.names[0]


def find_parts(source: str, storage: Storage, listing: Listing) -> Spill[Part]:
    path = storage.path()
    is_literal = not is_pattern(path) or os.path.exists(source)
    is_folder = is_literal and _is_folder(path, storage)

    kind: ContentKind
    if is_folder:
        folder = path.rstrip("/") + "/"
        kind, names = choose_contents(storage.walk(folder, listing), listing)
    elif is_literal:
        folder = folder_of(path)
        kind = "parquet" if path.lower().endswith(PARQUET_SUFFIXES) else "archives"
        names = Spill(listing.scratch, [path.removeprefix(folder)])
    else:
        folder = folder_of(re.split(r"[{*]", path)[0])
        matches = (match.removeprefix(folder) for match in _matches(path, storage, listing))
        kind, names = choose_contents(matches, listing, by_pattern=True)

    if kind == "images":
        batches = batched(names, _LOOSE_IMAGES_IN_A_PART)
        return Spill(listing.scratch, (_loose_images(folder, batch, storage) for batch in batches))
    if kind == "parquet" and is_folder and (splits := splits_among(names)):
        raise UsageError(
            f"{source} holds the splits {', '.join(splits)}. Name the files of one, such as "
            f"'{storage.shown(folder)}{_pattern_for(splits, list(names))}'."
        )
    listing.notes += note_on_splits(list(names))

    def with_version(name: str) -> Part:
        part = Part(kind, folder, [name])
        version = patiently(partial(storage.version, part.path), storage.shown(folder + name))
        return part._replace(version=version)

    with closing(map_in_threads(with_version, names, REQUESTS_AT_ONCE)) as parts:
        return Spill(listing.scratch, Progress("finding", "files").count(parts))


def _loose_images(folder: str, names: list[str], storage: Storage) -> Part:
    if not isinstance(storage, LocalStorage):
        return Part("images", folder, names)
    return Part("images", folder, names, Version(None, stamp_of_all(folder + n for n in names)))


def _is_folder(path: str, storage: Storage) -> bool:
    """Spark and Dask write a folder that is named like one parquet file."""
    if is_image(path) or path.lower().endswith(ARCHIVE_SUFFIXES):
        return False
    return patiently(partial(storage.is_folder, path), storage.shown(path))


def _matches(pattern: str, storage: Storage, listing: Listing) -> Iterator[str]:
    expanded = list(islice(expand_braces(pattern), MOST_EXPANDED + 1))
    if len(expanded) > MOST_EXPANDED:
        raise UsageError(f"{pattern} names over {MOST_EXPANDED:,} files. Give their folder.")
    for each in expanded:
        paths = [each]
        if "*" in each:
            paths = sorted(patiently(partial(storage.glob, each), storage.shown(each)))
            if not paths:
                raise UsageError(f"Nothing matches {storage.shown(each)}. Check the pattern.")
        for path in paths:
            if _is_folder(path, storage):
                folder = path.rstrip("/") + "/"
                yield from (folder + name for name in storage.walk(folder, listing))
            else:
                yield path


def expand_braces(pattern: str) -> Iterator[str]:
    """As the shell does, with `{000..127}` and `{a,b}`."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, choices = match.groups()
    words: Iterator[str]
    if choices is not None:
        words = iter(choices.split(","))
    else:
        is_padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if is_padded else 1
        step = 1 if int(first) <= int(last) else -1
        words = (f"{number:0{width}d}" for number in range(int(first), int(last) + step, step))
    before, after = pattern[: match.start()], pattern[match.end() :]
    for word in words:
        yield from (before + word + rest for rest in expand_braces(after))


def _pattern_for(splits: list[str], names: list[str]) -> str:
    split = next((split for split in splits if split.startswith("train")), splits[0])
    name = next(name for name in names if split in name.lower())
    end = name.lower().rindex(split) + len(split)
    return name[:end] + ("/*" if name[end] == "/" else "*")
