"""What every reader yields, one image at a time, and what it learns on the way."""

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
    name: str
    fields: Mapping[str, str]  # All that may be its class. `labels.py` chooses among them.
    span: tuple[int, ...] = ()  # Unless it is a loose file: its shard, offset, size and checksum.


@dataclass(frozen=True)
class Place:
    """Where a dataset is."""

    store: Store
    location: str
    kind: Kind
    root: str  # What its names are relative to.
    group_column: str = ""  # Its index keeps this field, however many values it has.

    def path(self, name: str) -> str:
        return name if is_url(name) else os.path.join(self.root, name)

    def versions(self, names: list[str]) -> list[Version]:
        return list(map_in_threads(self.store.version, map(self.path, names), READS_AT_ONCE))


class Ignored(Counter[str]):
    """How many files of each kind were left out. Most kinds are suffixes."""

    def add(self, kind: str, count: int = 1) -> None:
        self[kind if kind in self or len(self) < _MOST_IGNORED_KINDS else "others"] += count


class Listing:
    """It is complete once all the records have been taken."""

    def __init__(self, place: Place, scratch: Path) -> None:
        self.place, self.store, self.scratch = place, place.store, scratch
        self.started_ns, self.ignored = time.time_ns(), Ignored()
        self.shards: list[str] = []
        self.shard_versions: list[Version] = []  # As they were before the shards were read.
        self.notes: list[str] = []
        self.doubt = ""  # Why labels that lie beside the images could not be read.
        self.watched = Spill[tuple[str, Version]](scratch)

    def watch(self, path: str) -> None:
        """A cached index is stale once this has another stamp."""
        self.watched.append((path, self.store.stamp(path)))

    def add(self, ignored: Mapping[str, int], doubt: str) -> None:
        self.doubt = self.doubt or doubt
        for kind, count in ignored.items():
            self.ignored.add(kind, count)


@contextmanager
def whole(path: str, kind: str) -> Iterator[None]:
    """Around the reading of an archive or a parquet file, to name it if it is damaged."""
    try:
        yield
    except Exception as error:  # Each format's library raises its own kinds.
        if isinstance(error, UsageError) or getattr(error, "errno", None) in NO_ROOM:
            raise
        remedy = "Replace it or move it away."
        raise UsageError(f"{path} is not a whole {kind} file ({error}). {remedy}") from error


def describe_ignored(ignored: Mapping[str, int]) -> str:
    """A sentence with a space after it, or nothing."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(ignored).most_common())
    return f"Ignored: {counts}. " if ignored else ""
