"""What every source yields, one image at a time, for the index and for `data pack` alike."""

import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mocofast.data.spill import Spill
from mocofast.errors import UsageError

Span = tuple[int, int, int]  # A shard's number, and an offset and a size in it.

_MOST_KINDS = 100


class Record(NamedTuple):
    """One image. If its source states no `label`, `labels.py` finds one from the other fields."""

    name: str
    label: str | None = None
    folder: str = ""  # Empty, or with a slash at its end.
    archive: str = ""  # The path of the archive that holds it.
    span: Span | None = None  # None for a loose file.


class Shard(NamedTuple):
    name: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, root: Path, name: str) -> "Shard":
        status = os.stat(root / name)
        return cls(name, status.st_size, status.st_mtime_ns)


class Ignored(Counter[str]):
    """How many files of each kind were left out. Most kinds are suffixes."""

    def add(self, kind: str, count: int = 1) -> None:
        self[kind if kind in self or len(self) < _MOST_KINDS else "others"] += count

    def merge(self, other: dict[str, int]) -> None:
        for kind, count in other.items():
            self.add(kind, count)


@dataclass
class Listing:
    """What a source learns besides its records. It is complete once they have all been taken."""

    subject: str  # The source, as the user named it.
    scratch: Path
    started_ns: int = field(default_factory=time.time_ns)
    shards: list[Shard] = field(default_factory=list)
    ignored: Ignored = field(default_factory=Ignored)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.watched = Spill[tuple[str, tuple[int, int]]](self.scratch)

    def watch(self, path: str | Path) -> None:
        """A cached index is stale once this folder or file has another stamp."""
        self.watched.append((str(path), stamp_of(path)))


def stamp_of(path: str | Path) -> tuple[int, int]:
    """The modification time, and a hash of what also tells when an archive has set that time."""
    try:
        status = os.stat(path)
    except OSError:  # Such as a link to a folder that is not mounted.
        return 0, 0
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0  # A folder's means little.
    return status.st_mtime_ns, hash((size, status.st_ctime_ns, status.st_ino))


def stamp_of_all(paths: Iterable[str]) -> str:
    return str(hash(tuple(map(stamp_of, paths))))


def describe_ignored(ignored: Mapping[str, int]) -> str:
    """A sentence with a space after it, or nothing."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(ignored).most_common())
    return f"Ignored: {counts}. " if ignored else ""


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Make it readable, or move it away."
        ) from error


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def first_folder(name: str) -> str:
    folder, separator, _ = name.partition("/")
    return folder if separator else ""
