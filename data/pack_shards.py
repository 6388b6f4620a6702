"""Writing an index's samples as numbered tar shards, each once, whatever interrupts the work."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mocofast.data import store as storage
from mocofast.data.convert import Converter
from mocofast.data.fetch import FetchedIndex, write_json
from mocofast.data.images.errors import UnreadableFile, UnusableImage
from mocofast.data.images.metadata import JPEG_START, PNG_START
from mocofast.data.index.index import Index
from mocofast.data.parallel.jobs import map_jobs
from mocofast.data.progress import Progress
from mocofast.data.readers.kinds import is_image
from mocofast.data.readers.records import Listing, Record, Shard, stamp_of_all
from mocofast.data.readers.tar import TarWriter
from mocofast.data.unusable import Unusable, is_too_many
from mocofast.files import atomic_write

log = logging.getLogger(__name__)

_QUICK_RETRIES = 3


class _Losses(NamedTuple):
    """Of one shard."""

    unusable: list[Unusable]
    unreadable: list[int]  # Those samples of `unusable` that the storage did not deliver.


@dataclass(frozen=True)
class ShardWriter:
    """A receipt says that a shard is whole, where its images lie, and which are unusable.

    An unusable file keeps its place, empty if it cannot be read, so every sample keeps its number.
    """

    index: Index
    converter: Converter
    shard_size: int
    shards: Path
    receipts: Path

    @property
    def count(self) -> int:
        return math.ceil(len(self.index) / self.shard_size)

    def write_all(self, workers: int) -> list[Unusable]:
        """Returns the unusable files. If they are too many, not all shards may be there."""
        losses: dict[int, _Losses] = {}
        pauses, most_read = iter(storage.PAUSES_S), 0
        while True:
            self._write_pending(losses, workers)
            unreadable = sum(len(found.unreadable) for found in losses.values())
            read = sum(len(self._samples(number)) for number in losses) - unreadable
            if read > most_read:  # The work has moved on, so this is a new outage.
                pauses, most_read = iter(storage.PAUSES_S), read
            pause = next(pauses, None)
            if not unreadable or pause is None:
                return [each for _, found in sorted(losses.items()) for each in found.unusable]
            log.warning(f"{unreadable:,} files cannot be read. Trying again in {pause:g} s.")
            time.sleep(pause)

    def _write_pending(self, losses: dict[int, _Losses], workers: int) -> None:
        """The shards that are missing, and those whose unreadable files have come back."""
        again = [n for n, found in losses.items() if any(map(self._is_readable, found.unreadable))]
        for number in again:
            del losses[number]
            self._receipt(number).unlink()
        unusable = sum(len(found.unusable) for found in losses.values())
        pending = [number for number in range(self.count) if number not in losses]
        if not pending or self._is_too_many(unusable):
            return
        progress = Progress("packing", "shards", self.count)
        progress.advance(len(losses))
        may_free_disk = not losses  # Until a shard may have to be written again.
        with closing(map_jobs(self._write_once, pending, min(workers, len(pending)))) as written:
            for number, found in zip(pending, written, strict=True):
                losses[number] = found
                unusable += len(found.unusable)
                progress.advance(1)
                if self._is_too_many(unusable):
                    return
                if found.unreadable:
                    may_free_disk = False
                if may_free_disk and isinstance(self.index, FetchedIndex):
                    self.index.release(before=self._samples(number)[-1])

    def records(self, listing: Listing) -> Iterator[Record]:
        """The source of the packed folder's own index."""
        for number in range(self.count):
            listing.shards.append(Shard.at(self.shards, _shard_name(number)))
            places = json.loads(self._receipt(number).read_text())["places"]
            for sample, (offset, size) in zip(self._samples(number), places, strict=True):
                name, label = self.index.name(sample), self.index.class_of(sample)
                yield Record(name, label, span=(number, offset, size))

    def _is_too_many(self, unusable: int) -> bool:
        return is_too_many(unusable, len(self.index), self.converter.config.max_unusable)

    def _is_readable(self, sample: int) -> bool:
        try:
            self.index.read(sample)
        except UnusableImage as error:
            return not isinstance(error, UnreadableFile)
        return True

    def _samples(self, number: int) -> range:
        return range(len(self.index))[number * self.shard_size : (number + 1) * self.shard_size]

    def _receipt(self, number: int) -> Path:
        return self.receipts / f"{number}.json"

    def _write_once(self, number: int) -> _Losses:
        receipt, is_fetched = self._receipt(number), isinstance(self.index, FetchedIndex)
        files = dict.fromkeys(map(self.index.file_of, self._samples(number)))
        stamp = "" if is_fetched else stamp_of_all(files)
        if receipt.exists():
            stored = json.loads(receipt.read_text())
            # The user may have edited or repaired the files since. A fetched copy cannot change.
            if is_fetched or (stored.get("stamp") == stamp and not stored["unusable"]):
                return _Losses([Unusable(*each) for each in stored["unusable"]], [])
            receipt.unlink()
        losses, places = _Losses([], []), []
        with (
            atomic_write(self.shards / _shard_name(number)) as file,
            closing(TarWriter(file)) as tar,
        ):
            for sample in self._samples(number):
                data = self._content(sample, losses)
                name = f"{sample:010d}{_suffix(data, self.index.name(sample))}"
                places.append((tar.add(name, data), len(data)))
                if (label := self.index.labels[sample]) >= 0:
                    tar.add(f"{sample:010d}.cls", str(label).encode())
        write_json(receipt, {"places": places, "unusable": losses.unusable, "stamp": stamp})
        return losses

    def _read(self, sample: int) -> bytes:
        """A single failed read is repeated here. `write_all` waits for a longer outage to end."""
        for _ in range(_QUICK_RETRIES):
            with suppress(UnreadableFile):
                return self.index.read(sample)
        return self.index.read(sample)

    def _content(self, sample: int, losses: _Losses) -> bytes:
        data = b""
        try:
            data = self._read(sample)
            return self.converter.convert(data)
        except UnusableImage as error:
            losses.unusable.append(Unusable(sample, self.index.path(sample), str(error)))
            if isinstance(error, UnreadableFile):
                losses.unreadable.append(sample)
            return data


def _shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def _suffix(data: bytes, name: str) -> str:
    """WebDataset picks its decoder by the suffix."""
    if data.startswith(PNG_START):
        return ".png"
    if data.startswith(JPEG_START) or not is_image(name):
        return ".jpg"
    return os.path.splitext(name)[1].lower()
