"""All that the rest may know of a dataset."""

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

Runs = Sequence[tuple[int, int]]  # As in a `Plan`.

READS_AT_ONCE = 32
NO_STAMP = 0
_PROBES, _SLOW_READ_S = 16, 0.0005


class Fingerprint(TypedDict):
    """What a checkpoint remembers of its dataset."""

    samples: int
    source: str
    names_digest: str
    probes: list[str]
    groups: NotRequired[str]  # Their digest, in a checkpoint of a run with `data.group_column`.


class Source(ABC):
    location: str  # For people to read.
    labels: Labels
    fingerprint: Fingerprint
    groups: Groups | None  # Under `data.group_column`.
    is_remote_shards = False
    shard_bytes = 0  # If they are known.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, sample: int) -> bytes:
        """Raises `UnusableImage` or `StorageAway`."""

    @abstractmethod
    def name(self, sample: int) -> str:
        """It stays the same when the dataset is moved or packed."""

    @abstractmethod
    def path(self, sample: int) -> str:
        """Where the sample is, for people to read."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Each file that the dataset is read from."""

    @property
    def how_to_list_unusable(self) -> str:
        return f"List them with `mocofast data scan {self.location}`."

    def stamps(self, samples: Sequence[int]) -> list[int]:
        """Return a number for each sample that changes whenever its file does, without reading it.

        It is `NO_STAMP` where only the content can tell.
        """
        return [NO_STAMP] * len(samples)

    def reader(self, samples: Sequence[int], runs: Runs) -> Callable[[int], bytes]:
        """What reads these samples soonest."""
        return self.read

    def read_all(self, samples: Sequence[int], runs: Runs = ()) -> Iterator[bytes | UnusableImage]:
        """In order. Threads cost more than a quick read, so they take over after a slow one."""
        read, remaining = partial(self._read_unless_away, self.reader(samples, runs)), iter(samples)
        for sample in remaining:
            start, result = time.monotonic(), read(sample)
            is_slow = time.monotonic() - start > _SLOW_READ_S
            yield result
            if is_slow:
                yield from map_in_threads(read, remaining, READS_AT_ONCE)

    def wait_for(self, samples: Sequence[int]) -> list[bytes | UnusableImage]:
        """For work outside a loader, which would wait for its storage by itself."""
        return outages.retrying(lambda: list(self.read_all(samples)), outages.LISTING_S)

    def _read_unless_away(self, read: Callable[[int], bytes], sample: int) -> bytes | UnusableImage:
        """An image is unusable only if it cannot be read, again and again, while others can."""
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
        """Return digests of a few evenly spaced files as they are now, or "" if unreadable."""
        digests = partial(map_in_threads, self._digest, self._probed(), _PROBES)
        return outages.retrying(lambda: list(digests()), outages.LISTING_S)

    def changed_probes(self) -> list[int]:
        """Return the samples among those files whose content is not what the fingerprint says."""
        digests = zip(self._probed(), self.fingerprint["probes"], self.probe_digests(), strict=True)
        return [sample for sample, then, now in digests if then and now and then != now]

    def _probed(self) -> list[int]:
        return sorted(set(map(int, np.linspace(0, len(self) - 1, _PROBES))))

    def _digest(self, sample: int) -> str:
        with suppress(UnusableImage):
            return hashlib.sha256(self.read(sample)).hexdigest()[:16]
        return ""
