"""Splitting a dataset into parts that `data pack` reads in parallel, each in a single pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import NamedTuple

from mocofast.data.images.errors import UnusableImage, require_bytes
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.archive import archive_members
from mocofast.data.readers.parquet import parquet_rows
from mocofast.data.readers.records import Listing, Place, Record, whole
from mocofast.data.readers.samples import Member, samples
from mocofast.data.readers.tar import Entry
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.spill import batched
from mocofast.data.store.clients import Version

# Files are gathered into one part, and share its shards, until they total this many bytes.
PART_BYTES = 1 << 28


class Item(NamedTuple):
    """One file that `data pack` has read from its source: an image, or a file of labels.

    `content` is the image's bytes, or the error that explains why there are none. It is None for a
    file of labels.
    """

    member: Member
    content: bytes | UnusableImage | None
    path: str = ""


class Part(ABC):
    """A portion of the source dataset that one process packs into shards of its own."""

    @abstractmethod
    def identity(self) -> object:
        """Return a value that changes with the part's input, so that stale work is not reused."""

    @abstractmethod
    def items(self, listing: Listing, skip: int) -> Iterator[Item]: ...

    def records(self, members: Iterable[Member], listing: Listing) -> Iterator[Record]:
        """Yield a record for each of the part's members that becomes a sample of the dataset.

        By default every member does. Archives also hold label files and masks, which do not.
        """
        return (Record(name, fields or {}, span) for name, _, fields, span in members)


@dataclass
class Samples(Part):
    """A part that is a range of samples from an indexed source: loose images, a list or a pack."""

    index: Index
    samples: range

    def identity(self) -> object:
        files = dict.fromkeys(map(self.index.file_of, self.samples))
        stamps = map_in_threads(self.index.place.store.stamp, files, READS_AT_ONCE)
        return self.samples, list(map(self.index.record, self.samples)), list(stamps)

    def items(self, listing: Listing, skip: int) -> Iterator[Item]:
        for batch in batched(self.samples[skip:], READS_AT_ONCE):
            for sample, content in zip(batch, self.index.wait_for(batch), strict=True):
                name, fields, _ = self.index.record(sample)
                yield Item(Member(name, (), dict(fields)), content, self.index.path(sample))


@dataclass
class Files(Part, ABC):
    place: Place
    files: list[tuple[str, Version]]  # Each file's name and version.

    def identity(self) -> object:
        return self.files


@dataclass
class Parquet(Files):
    image_column: str

    def items(self, listing: Listing, skip: int) -> Iterator[Item]:
        files = (parquet_rows(self.place, *file, self.image_column) for file in self.files)
        for (name, fields, _), content in islice(chain.from_iterable(files), skip, None):
            yield Item(Member(name, (), dict(fields)), content, self.place.path(name))


class Archives(Files):
    def items(self, listing: Listing, skip: int) -> Iterator[Item]:
        for name, version in self.files:
            path = self.place.path(name)
            with whole(path, "tar or zip"), self.place.store.open(path, version) as stream:
                for member, entry in archive_members(stream, (name,), listing):
                    if (skip := skip - 1) < 0:
                        inner = "/".join([path, *member.archives[1:]])
                        content = _content(entry, inner) if member.labels is None else None
                        yield Item(member, content, f"{inner}/{member.name}")

    def records(self, members: Iterable[Member], listing: Listing) -> Iterator[Record]:
        for _, of_one in groupby(members, lambda member: member.archives[0]):
            yield from samples(of_one, listing)


def _content(entry: Entry, archive: str) -> bytes | UnusableImage:
    try:
        require_bytes(entry.size)
    except UnusableImage as error:
        return error
    with whole(archive, "tar or zip"):
        return entry.open().read()


def grouped(place: Place, names: list[str]) -> Iterator[list[tuple[str, Version]]]:
    """Split the files into consecutive lists of (name, version), one list for each part to pack.

    Each list but the last totals at least `PART_BYTES`.
    """
    group, size = [], 0
    for name, version in zip(names, place.versions(names), strict=True):
        group.append((name, version))
        size += version.size
        if size >= PART_BYTES or name is names[-1]:
            yield group
            group, size = [], 0
