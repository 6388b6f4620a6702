"""`Index`, the `Source` that reads a dataset's images through its memory-mapped index."""

import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from tarfile import BLOCKSIZE

from mocofast.base.errors import UsageError
from mocofast.base.files import atomic_copy, link_first
from mocofast.base.urls import is_url
from mocofast.data.checksums import checksum
from mocofast.data.images.errors import ShardRewritten, require_bytes
from mocofast.data.index import stored as formats
from mocofast.data.index.stored import Row, Stored, Table, Version1Table
from mocofast.data.labels.groups import Groups, name_of
from mocofast.data.labels.labels import (
    Labels,
    choose_labels,
    field_named,
    group_fields,
    is_label_name,
)
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import PACKED_INDEX
from mocofast.data.readers.records import Place, Record
from mocofast.data.readers.tar import is_header_of
from mocofast.data.sampling.order import RUN_LENGTH
from mocofast.data.source import NO_STAMP, READS_AT_ONCE, Fingerprint, Runs, Source
from mocofast.data.spill import batched
from mocofast.data.store.clients import COARSEST_CLOCK_NS, Version, tag_of
from mocofast.data.store.store import Piece

_LARGEST_PIECE, _REMEMBERED_RUNS = 1 << 25, 1 << 14
_STAMPS_FOR_A_THREAD = 64
_MANY_OF_A_RUN = RUN_LENGTH // 16


class Index(Source):
    def __init__(self, stored: Stored, place: Place, file: Path, label_column: str = "") -> None:
        self.stored, self.place, self.file, self.location = stored, place, file, place.location
        self.label_column = label_column or stored.get("label_column", "")
        self.shards: list[str] = [place.path(name) for name in stored["shards"]]
        self.ignored: dict[str, int] = stored["ignored"]
        self.is_remote_shards = bool(self.shards) and is_url(self.shards[0])
        self.shard_bytes = sum(size for size, _ in stored.get("shard_stamps", ()))
        self.is_version_1, self._fields = stored["format_version"] == 1, formats.fields_of(stored)
        self._samples = (
            Version1Table(stored)
            if self.is_version_1
            else Table(stored["samples"], stored["sample_ends"])
        )
        # Loose files have no checksums, and neither do the indexes of earlier releases.
        self.checksums = stored["checksums"].numpy() if "checksums" in stored else None
        self._pieces = lru_cache(_REMEMBERED_RUNS)(lambda run, epoch, pid: self._prefetch(run))

    def __len__(self) -> int:
        return int(self.stored["count"])

    @cached_property
    def labels(self) -> Labels:  # type: ignore[override]
        fields, groups = dict(self._fields), field_named(self.place.group_column, self._fields)
        if groups != field_named(self.label_column, fields) and not is_label_name(groups):
            # The field that identifies related images is not a candidate for the class.
            fields.pop(groups, None)
        return choose_labels(fields, len(self), self.label_column, self.stored["doubt"])

    @cached_property
    def groups(self) -> Groups | None:  # type: ignore[override]
        if not (column := self.place.group_column):
            return None
        if field_named(column, [hashed := self.stored.get("hashed", "")]) == hashed:
            return Groups(
                len(self), self.stored["hashes"].numpy().__getitem__, f"the field {column!r}"
            )
        known = group_fields(self._fields)
        if (column := field_named(column, known)) not in known:
            in_a_pack = " A pack keeps a field of over 32,000 values only by `pack --group_column`."
            raise UsageError(
                f"{self.location} has no group column {column!r}. There are: "
                f"{', '.join(known) or 'none'}.{in_a_pack * (self.place.kind == 'pack')}"
            )
        field = known[column]
        return Groups.named(len(self), field.classes, field.__getitem__, field.origin)

    @cached_property
    def fingerprint(self) -> Fingerprint:  # type: ignore[override]
        digest, probes = self.stored["names_digest"], self.stored["probes"]
        return Fingerprint(
            samples=len(self), source=self.location, names_digest=digest, probes=probes
        )

    @property
    def has_moved(self) -> bool:
        return bool(self.stored["source"] != self.location)

    def locate(self, sample: int) -> Row:
        """Return the sample's name and `[shard number, offset, size]`, or `[]` for a loose file."""
        try:
            return self._samples[sample]
        except zlib.error as error:
            raise UsageError(f"The index {self.file} is damaged. Restore or delete it.") from error

    def name(self, sample: int) -> str:
        return self.locate(sample)[0]

    def record(self, sample: int) -> Record:
        fields = self._fields.items()
        known = {
            name: values[codes[sample]] for name, (values, codes) in fields if codes[sample] >= 0
        }
        if "hashed" in self.stored and (key := int(self.stored["hashes"][sample])) >= 0:
            known[self.stored["hashed"]] = name_of(key)
        return Record(self.name(sample), known)

    def file_of(self, sample: int) -> str:
        name, span = self.locate(sample)
        return self.shards[span[0]] if span else self.place.path(name)

    def path(self, sample: int) -> str:
        inside = f"/{self.name(sample).lstrip('/')}" if self.shards else ""
        return self.file_of(sample) + inside

    def files(self) -> Iterator[str]:
        return chain([self.location], self.shards or map(self.file_of, range(len(self))))

    def read(self, sample: int, pieces: Sequence[Piece] = ()) -> bytes:
        name, span = self.locate(sample)
        if not span:
            return self.place.store.read(self.place.path(name))
        shard, offset, size = span
        length = BLOCKSIZE + require_bytes(size)
        member = self.place.store.read(self.shards[shard], offset - BLOCKSIZE, length, pieces)
        if len(member) < length or not is_header_of(member[:BLOCKSIZE], size, name, sample):
            raise ShardRewritten
        content = member[BLOCKSIZE:]
        if self.checksums is not None and checksum(content) != int(self.checksums[sample]):
            raise ShardRewritten
        return content

    def stamps(self, samples: Sequence[int]) -> list[int]:
        settled = time.time_ns() - COARSEST_CLOCK_NS

        def stamp_of(file: str) -> int:
            version = self.place.store.stamp(file)
            # A file that was just written could change again and keep the same time stamp.
            return tag_of(*version) if version.modified_ns <= settled else NO_STAMP

        files = list(map(self.file_of, samples))
        parts = list(batched(dict.fromkeys(files), _STAMPS_FOR_A_THREAD))
        stamps = map_in_threads(lambda part: list(map(stamp_of, part)), parts, READS_AT_ONCE)
        of_file = dict(zip(chain.from_iterable(parts), chain.from_iterable(stamps), strict=True))
        return [of_file[file] for file in files]

    def reader(self, samples: Sequence[int], runs: Runs) -> Callable[[int], bytes]:
        """Return a function that reads a sample's bytes, and start prefetching for these samples.

        A run is a block of `RUN_LENGTH` consecutive samples, and is prefetched whole. `runs` lists
        those to prefetch, each with its epoch. If it is empty, a run is prefetched if many of
        `samples` lie in it, or if the cache can hold all of the remote shards.
        """
        if not self.shards:
            return self.read
        if not runs:
            keeps_all = (
                self.is_remote_shards and 0 < self.shard_bytes < self.place.store.cache.limit / 2
            )
            counts = Counter(sample // RUN_LENGTH for sample in samples)
            runs = [(run, -1) for run in counts if keeps_all or counts[run] >= _MANY_OF_A_RUN]
        pieces: dict[int, list[Piece]] = {}
        for run, epoch in runs:
            pieces.setdefault(run, self._pieces(run, epoch, os.getpid()))
        return lambda sample: self.read(sample, pieces.get(sample // RUN_LENGTH, ()))

    def _prefetch(self, run: int) -> list[Piece]:
        samples = range(len(self))[run * RUN_LENGTH : (run + 1) * RUN_LENGTH]
        extents: list[list[int]] = []  # Each is a shard, a start and an end.
        for _, (shard, offset, size) in map(self.locate, samples):
            if (
                extents
                and extents[-1][0] == shard
                and offset + size - extents[-1][1] < _LARGEST_PIECE
            ):
                extents[-1][2] = offset + size
            elif size < _LARGEST_PIECE:
                extents.append([shard, offset - BLOCKSIZE, offset + size])
        return [self.place.store.prefetch(self.shards[shard], *ends) for shard, *ends in extents]

    def save(self, versions: list[Version]) -> None:
        """Write the index file, adding the shards' `versions` and the digests of a few images.

        The shards must be complete, since both are later used to detect changes.
        """
        self.stored["shard_tags"] = [version.tag for version in versions]
        self.stored["shard_stamps"] = [[size, time or tag] for size, time, tag in versions]
        self.stored |= {"probes": self.probe_digests(), "label_column": self.label_column}
        formats.save(self.stored, self.file)

    def pin(self, target: Path) -> "Index":
        """Link or copy the index file to `target`, a training run's own path, so the run keeps it.

        Return the index that the run must read from then on. A copy is reopened from `target`,
        because on NFS a cached file may be deleted while it is being read.
        """
        self._share_as(target)
        if target.samefile(self.file):
            return self
        return Index(formats.load(target), self.place, target, self.label_column)

    def _share_as(self, target: Path) -> None:
        """Make `target` a link to this index's file or to an identical one, or else a copy of it.

        A link is safe because an index never changes once it is written.
        """
        if link_first(chain([self.file], self._pinned_by_other_runs(target)), target):
            return
        # A pack's own index lasts as long as its images do, so a symbolic link to it is enough.
        is_a_packs = self.file == Path(self.location, PACKED_INDEX)
        if not (is_a_packs and link_first([self.file], target, symbolic=True)):
            atomic_copy(self.file, target)

    def _pinned_by_other_runs(self, target: Path) -> Iterator[Path]:
        identity = "source", "listed_at", "names_digest"
        for other in target.absolute().parent.parent.glob(f"*/{target.name}"):
            with suppress(OSError, UsageError, KeyError):
                if not other.is_symlink() and other.stat().st_size == self.file.stat().st_size:
                    theirs = formats.load(other)
                    if all(theirs[key] == self.stored[key] for key in identity):
                        yield other
