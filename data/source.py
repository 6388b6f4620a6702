"""`Source`, the interface through which all other code accesses a dataset."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NotRequired, TypedDict

import numpy as np

from mocofast.base import outages
from mocofast.base.errors import StorageAway
from mocofast.data.images.errors import UnreadableFile, UnusableImage
from mocofast.data.labels.groups import Groups
from mocofast.data.labels.labels import Labels
from mocofast.data.parallel.workers import map_in_threads

Runs = Sequence[tuple[int, int]]  # The (run number, epoch) pairs of `Plan.runs`.

READS_AT_ONCE = 32
NO_STAMP = 0
_PROBES, _SLOW_READ_S = 16, 0.0005


class Fingerprint(TypedDict):
    """A summary that identifies a dataset. Checkpoints store it, to detect a change on resume."""

    samples: int  # The number of images.
    source: str  # The dataset's location.
    names_digest: str
    probes: list[str]  # Digests of a few evenly spaced files, with "" for an unreadable one.
    # The digest of the groups of related images. Only runs with `data.group_column` store it.
    groups: NotRequired[str]


class Source(ABC):
    """A dataset whose image files can be read in any order, by their sample numbers."""

    location: str  # Where the dataset is, as shown in messages.
    labels: Labels
    fingerprint: Fingerprint
    groups: Groups | None  # The groups of related images, if `data.group_column` is set.
    is_remote_shards = False
    shard_bytes = 0  # The total size of the tar shards, or 0 if it is unknown.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, sample: int) -> bytes:
        """Return the bytes of a sample's image file.

        Raise `UnusableImage` if this file cannot be used, or `StorageAway` during a storage outage.
        """

    @abstractmethod
    def name(self, sample: int) -> str:
        """Return a sample's name, which stays the same when the dataset is moved or packed."""

    @abstractmethod
    def path(self, sample: int) -> str:
        """Return the location of a sample's image, for use in messages."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Yield the path of each file that the dataset is read from."""

    @property
    def how_to_list_unusable(self) -> str:
        return f"List them with `mocofast data scan {self.location}`."

    def stamps(self, samples: Sequence[int]) -> list[int]:
        """Return a number for each sample that changes whenever its file does, without reading it.

        The number is `NO_STAMP` if a change can only be detected from the file's content.
        """
        return [NO_STAMP] * len(samples)

    def reader(self, samples: Sequence[int], runs: Runs) -> Callable[[int], bytes]:
        """Return the fastest function for reading these samples, one sample per call.

        By default that is `read`. A subclass may fetch the `runs` of consecutive samples in bulk.
        """
        return self.read

    def read_all(self, samples: Sequence[int], runs: Runs = ()) -> Iterator[bytes | UnusableImage]:
        """Yield each sample's bytes in order, or the error that makes the sample unusable.

        Threads cost more than a quick read, so a thread pool takes over only after a slow read.
        """
        read, remaining = partial(self._read_unless_away, self.reader(samples, runs)), iter(samples)
        for sample in remaining:
            start, result = time.monotonic(), read(sample)
            is_slow = time.monotonic() - start > _SLOW_READ_S
            yield result
            if is_slow:
                yield from map_in_threads(read, remaining, READS_AT_ONCE)

    def wait_for(self, samples: Sequence[int]) -> list[bytes | UnusableImage]:
        """Read the samples as `read_all` does, but retry for a while during a storage outage.

        This is for code outside a loader, since a loader waits out an outage by itself.
        """
        return outages.retrying(lambda: list(self.read_all(samples)), outages.LISTING_S)

    def _read_unless_away(self, read: Callable[[int], bytes], sample: int) -> bytes | UnusableImage:
        """Return a sample's bytes, or the error that makes it unusable.

        A failed read is retried, and the image counts as unusable only if it keeps failing while
        other files can be read. If they cannot, the storage is down, and `StorageAway` is raised.
        """
        for attempt in (read, self.read, self.read):
            try:
                return attempt(sample)
            except UnreadableFile as error:
                failure = error
            except UnusableImage as error:
                return error
            if not any(map(self._digest, self._probed())):
                raise StorageAway(f"No file of {self.location} can be read ({failure}).")
        return failure

    def probe_digests(self) -> list[str]:
        """Return the current digests of a few evenly spaced files, or "" for an unreadable one."""
        digests = partial(map_in_threads, self._digest, self._probed(), _PROBES)
        return outages.retrying(lambda: list(digests()), outages.LISTING_S)

    def changed_probes(self) -> list[int]:
        """Return the samples whose content has changed since the fingerprint was taken.

        Only the few evenly spaced files whose digests are in the fingerprint are checked.
        """
        digests = zip(self._probed(), self.fingerprint["probes"], self.probe_digests(), strict=True)
        return [sample for sample, then, now in digests if then and now and then != now]

    def _probed(self) -> list[int]:
        return sorted(set(map(int, np.linspace(0, len(self) - 1, _PROBES))))

    def _digest(self, sample: int) -> str:
        with suppress(UnusableImage):
            return hashlib.sha256(self.read(sample)).hexdigest()[:16]
        return ""
