"""The files below a folder, in an order that never varies, and which of them are the dataset."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from mocofast.data.progress import Progress
from mocofast.data.readers.kinds import (
    ARCHIVE_SUFFIXES,
    PACKED_INDEX,
    PARQUET_SUFFIXES,
    UNFINISHED_PACK,
    is_image,
    is_plain_tar,
    stem_of,
    suffix_of,
)
from mocofast.data.readers.records import Ignored, Listing, reading
from mocofast.data.spill import Spill, sorted_on_disk
from mocofast.errors import UsageError

ContentKind = Literal["images", "archives", "parquet"]


class Contents(NamedTuple):
    kind: ContentKind
    names: Spill[str]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "lost+found"


def walk(root: str | Path, listing: Listing) -> Iterator[str]:
    """Each file's path below `root`. Links are followed, and a cycle of them ends."""
    return _walk(str(root), "", frozenset(), listing, Progress("listing", "files"))


def _walk(
    folder: str, prefix: str, ancestors: frozenset[str], listing: Listing, progress: Progress
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    entries = sorted_on_disk(_entries(folder, listing, progress), listing.scratch)
    for name, is_folder in entries:
        if is_folder:
            inner = os.path.join(folder, name)
            yield from _walk(inner, f"{prefix}{name}/", ancestors | {real}, listing, progress)
        else:
            yield prefix + name


def _entries(folder: str, listing: Listing, progress: Progress) -> Iterator[tuple[str, bool]]:
    with reading(folder), os.scandir(folder) as scan:
        listing.watch(folder)
        for entry in progress.count(scan):
            if is_hidden(entry.name):
                continue
            if not entry.is_symlink():
                yield entry.name, entry.is_dir()
                continue
            if not is_image(entry.name) and not os.path.exists(entry):
                listing.watch(entry.path)  # It may come back as a folder.
                if "." not in entry.name:
                    listing.ignored.add("dangling links, perhaps to folders")
                    continue
            # Unlike `entry.is_dir`, `os.path.isdir` does not raise on a link to itself.
            yield entry.name, os.path.isdir(entry)


def choose_contents(names: Iterable[str], listing: Listing, by_pattern: bool = False) -> Contents:
    """The majority decides: there may be a cover picture beside shards, or a zip beside images."""
    images, archives, parquet = (Spill[str](listing.scratch) for _ in range(3))
    for name in names:
        if is_image(name):
            images.append(name)
        elif name.lower().endswith(ARCHIVE_SUFFIXES):
            archives.append(name)
        elif name.lower().endswith(PARQUET_SUFFIXES) and not _is_arrow_cache(name):
            parquet.append(name)
        elif os.path.basename(name) == UNFINISHED_PACK:
            raise UsageError(
                f"{listing.subject} takes in {os.path.dirname(name)}, an unfinished pack. "
                "Keep the output of `mocofast data pack` outside the dataset."
            )
        elif os.path.basename(name) == PACKED_INDEX:
            listing.notes.append(
                f"{name} is not read, so that pack's classes are only its own numbers. "
                "To keep their names, give the packed folder itself, on a mounted file system."
            )
        else:
            listing.ignored.add(suffix_of(name))

    if not by_pattern:
        archives = Spill(listing.scratch, _without_strays(list(archives), listing.ignored))
    # Beside tars, parquet files hold only captions and the like, as img2dataset writes them.
    has_tars = any(map(is_plain_tar, archives))
    if len(archives) >= max(1, len(images), 0 if has_tars else len(parquet)):
        chosen = Contents("archives", archives)
    elif len(parquet) >= max(1, len(images)):
        chosen = Contents("parquet", parquet)
    else:
        chosen = Contents("images", images)
    for others in (images, archives, parquet):
        if others is not chosen.names:
            for name in others:
                listing.ignored.add(suffix_of(name))
    return chosen


def _without_strays(archives: list[str], ignored: Ignored) -> Iterator[str]:
    """Among plain tars, a compressed archive counts only if it fills a gap in their series.

    Otherwise it is a copy of one of them, or something else, such as a zip of annotations.
    """
    plain = {stem_of(name) for name in archives if is_plain_tar(name)}
    series = {_without_digits(stem) for stem in plain}
    are_most_plain = 2 * len(plain) >= len(archives)
    for name in archives:
        stem = stem_of(name)
        is_stray = stem in plain or (are_most_plain and _without_digits(stem) not in series)
        if is_stray and not is_plain_tar(name):
            ignored.add(suffix_of(name))
        else:
            yield name


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_arrow_cache(name: str) -> bool:
    """`datasets` keeps the results of `map` beside a saved dataset. They would repeat it."""
    return name.endswith(".arrow") and os.path.basename(name).startswith("cache-")
