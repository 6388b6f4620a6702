"""Groups of images that are each other's positives: of one patient, scene or clip.

All samples are sorted by their group in one file, which is mapped and never read whole.
"""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mocofast.data.randomness import Floats, Ints
from mocofast.files import atomic_write, cache_folder, locked

ALONE = -1
# For some samples, a number that is the same within a group, or a negative one for none.
Keys = Callable[[Ints], Ints]

_AT_ONCE = 1 << 20
_ROW = np.dtype("S16")  # A key and a sample, big-endian, so that bytes sort as the numbers do.


def key_of(value: str) -> int:
    digest = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 2 if value else ALONE


def _rows(keys: Ints, samples: Ints) -> np.ndarray:
    return np.stack([keys, samples], axis=1).astype(">i8").view(_ROW)[:, 0]


class Groups:
    def __init__(self, count: int, keys: Keys, origin: str) -> None:
        self._count, self._keys, self._origin = count, keys, origin
        digest = hashlib.sha256()
        for samples in self._chunks():
            digest.update(keys(samples).astype(np.int64).tobytes())
        file = cache_folder() / f"groups-{digest.hexdigest()[:32]}"
        with locked(file.with_suffix(".lock")):
            if not (file.exists() and file.stat().st_size == count * _ROW.itemsize):
                self._write(file)
        self._sorted = np.asarray(np.memmap(file, _ROW, "r"))
        self._samples = self._sorted.view(">i8")[1::2]

    def _chunks(self) -> Iterator[Ints]:
        for start in range(0, self._count, _AT_ONCE):
            yield np.arange(start, min(start + _AT_ONCE, self._count))

    def _write(self, file: Path) -> None:
        with atomic_write(file) as stream:
            for samples in self._chunks():
                stream.write(_rows(self._keys(samples), samples).tobytes())
            stream.flush()
            rows = np.memmap(stream, _ROW, "r+")
            rows.sort()
            rows.flush()

    def _spans(self, samples: Ints) -> tuple[Ints, Ints, Ints]:
        """Where each one's group starts in the file, where it is itself, and the group's size."""
        keys, zeros = self._keys(samples).astype(np.int64), np.zeros_like(samples)
        bounds = _rows(keys, zeros), _rows(keys, samples), _rows(keys + 1, zeros)
        start, own, end = map(self._sorted.searchsorted, bounds)
        return start, own, np.where(keys < 0, 1, end - start)

    def ids(self, samples: Ints) -> Ints:
        """A group goes by its first sample's number, however it was indexed. Or `ALONE`."""
        start, _, size = self._spans(samples)
        return np.where(size > 1, self._samples[start], ALONE).astype(np.int64)

    def partners(self, samples: Ints, draws: Floats) -> Ints:
        """Another image of each one's group, all equally likely. One that is alone gets itself."""
        start, own, size = self._spans(samples)
        place = start + (own - start + 1 + (draws * (size - 1)).astype(np.int64)) % size
        return np.where(size > 1, self._samples[place], samples).astype(np.int64)

    @property
    def is_one_group(self) -> bool:
        return bool(self._spans(np.zeros(1, np.int64))[2][0] == self._count)

    def describe(self) -> str:
        groups = alone = 0
        keys = self._sorted.view(">i8")[::2]
        for places in self._chunks():
            own = keys[places]
            is_first = (places == 0) | (own != keys[places - 1])
            is_last = (places == self._count - 1) | (own != keys[(places + 1) % self._count])
            is_alone = (own < 0) | (is_first & is_last)
            groups += int((is_first & ~is_alone).sum())
            alone += int(is_alone.sum())
        return f"{groups:,} from {self._origin}, and {alone:,} images alone"
