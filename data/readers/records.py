"""The types that dataset readers share, such as an image's `Record` and a dataset's `Listing`."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mocofast.base.errors import UsageError
from mocofast.base.files import NO_ROOM
from mocofast.base.urls import is_url
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.spill import Spill
from mocofast.data.store.clients import Version
from mocofast.data.store.store import Store

Kind = Literal["pack", "folder", "pattern", "list", "images", "archives", "parquet"]
Findings = tuple[Mapping[str, int], str]  # The `ignored` and the `doubt` of a part's listing.
_MOST_IGNORED_KINDS = 100


class Record(NamedTuple):
    """One image of a dataset, as a reader lists it."""

    name: str
    # Every value that may be the image's class, by field name. `labels.py` chooses among them.
    fields: Mapping[str, str]
    span: tuple[int, ...] = ()  # The shard, offset, size and checksum. Empty for a loose file.


@dataclass(frozen=True)
class Place:
    """A dataset's location and kind, with the `Store` through which its files are read."""

    store: Store
    location: str
    kind: Kind
    root: str  # The folder or URL that the dataset's file names are relative to.
    # The field that identifies related images. The index keeps it, however many values it has.
    group_column: str = ""

    def path(self, name: str) -> str:
        return name if is_url(name) else os.path.join(self.root, name)

    def versions(self, names: list[str]) -> list[Version]:
        return list(map_in_threads(self.store.version, map(self.path, names), READS_AT_ONCE))


class Ignored(Counter[str]):
    """Counts of the files that were left out of a dataset, by kind. Most kinds are suffixes."""

    def add(self, kind: str, count: int = 1) -> None:
        self[kind if kind in self or len(self) < _MOST_IGNORED_KINDS else "others"] += count


class Listing:
    """The state that readers collect while listing a dataset: shards, notes and ignored files.

    It is complete only once the reader's records have all been consumed.
    """

    def __init__(self, place: Place, scratch: Path) -> None:
        self.place, self.store, self.scratch = place, place.store, scratch
        self.started_ns, self.ignored = time.time_ns(), Ignored()
        self.shards: list[str] = []
        self.shard_versions: list[Version] = []  # The versions from before the shards were read.
        self.notes: list[str] = []
        self.doubt = ""  # Why labels that lie beside the images could not be read.
        self.watched = Spill[tuple[str, Version]](scratch)

    def watch(self, path: str) -> None:
        """Record the path's current version, so that a cached index is rebuilt if it changes."""
        self.watched.append((path, self.store.stamp(path)))

    def add(self, ignored: Mapping[str, int], doubt: str) -> None:
        self.doubt = self.doubt or doubt
        for kind, count in ignored.items():
            self.ignored.add(kind, count)


@contextmanager
def whole(path: str, kind: str) -> Iterator[None]:
    """Turn errors from reading an archive or parquet file into a `UsageError` that names it.

    The message says that the file is damaged. A `UsageError` or a full disk passes through as it
    is.
    """
    try:
        yield
    except Exception as error:  # Each format's library raises its own exception types.
        if isinstance(error, UsageError) or getattr(error, "errno", None) in NO_ROOM:
            raise
        remedy = "Replace it or move it away."
        raise UsageError(f"{path} is not a whole {kind} file ({error}). {remedy}") from error


def describe_ignored(ignored: Mapping[str, int]) -> str:
    """Return a sentence such as "Ignored: 20 .xml. ", with a trailing space, or "" for no files."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(ignored).most_common())
    return f"Ignored: {counts}. " if ignored else ""
