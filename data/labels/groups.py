"""Groups of images that are each other's positives: of one patient, scene or clip.

All samples are sorted by their group in one file, which is mapped and never read whole.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mocofast.base.files import atomic_write, cache_folder, locked
from mocofast.data.randomness import Floats, Ints, hash64

ALONE = -1
# Gives each sample the `key_of` its group's name, or a negative number if it has no group.
Keys = Callable[[Ints], Ints]

_AT_ONCE = 1 << 20
_ROW = np.dtype("S16")  # A key and a sample, big-endian, so that bytes sort as the numbers do.
_NAME_OF_A_KEY = re.compile("key:[0-3][0-9a-f]{15}")
# What tables write in a cell whose value is not known.
_MISSING = (
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "none", "null", "nil", "\\n", "undefined"),
    *("unknown", "missing", "not available", "-", "--", "---", "\u2013", "\u2014", "?", "."),
)


def key_of(value: str) -> int:
    """Return a hash of a group's name. It is the same in every dataset."""
    if value.startswith("key:") and _NAME_OF_A_KEY.fullmatch(value):
        return int(value.removeprefix("key:"), 16)
    digest = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 2 if value else ALONE


def name_of(key: int) -> str:
    """Return a name whose `key_of` is this key, for packing an index that has kept only keys."""
    return f"key:{key:016x}"


def _is_missing(name: str) -> bool:
    """A level of folders has its parents in its name, as in `benign/unknown`."""
    return name.lower() in _MISSING or name.lower().rpartition("/")[2] in _MISSING


def _rows(keys: Ints, samples: Ints) -> np.ndarray:
    return np.stack([keys, samples], axis=1).astype(">i8").view(_ROW)[:, 0]


# An index that keeps only hashes cannot ignore case, so each usual capitalisation is listed.
_MISSING_KEYS = tuple(
    key_of(spell(word))
    for word in _MISSING
    for spell in (str.lower, str.upper, str.title, str.capitalize)
)


class Groups:
    """Which group each sample is in. A sample whose key is one of `missing` is in none."""

    def __init__(
        self, count: int, keys: Keys, origin: str, missing: Iterable[int] = _MISSING_KEYS
    ) -> None:
        self._count, self._stated_keys, self.origin = count, keys, origin
        self._missing = np.fromiter(missing, np.int64)
        digest = hashlib.sha256()
        for samples in self._chunks():
            digest.update(self.keys(samples).tobytes())
        file = cache_folder() / f"groups-{digest.hexdigest()[:32]}"
        with locked(file.with_suffix(".lock")):
            if not (file.exists() and file.stat().st_size == count * _ROW.itemsize):
                self._write(file)
        self._sorted = np.asarray(np.memmap(file, _ROW, "r"))
        self._samples = self._sorted.view(">i8")[1::2]

    @classmethod
    def named(cls, count: int, names: Sequence[str], places: Keys, origin: str) -> "Groups":
        """`places` gives each sample's place in `names`, or -1 if it has no name."""
        keys = np.array([*map(key_of, names), ALONE], np.int64)
        missing = map(key_of, filter(_is_missing, names))
        return cls(count, lambda samples: keys[places(samples)], origin, missing)

    def with_missing_values_as_groups(self) -> "Groups":
        """Return the groups of a stored run that took `NA` and its like for names."""
        return Groups(self._count, self._stated_keys, self.origin, missing=())

    def keys(self, samples: Ints) -> Ints:
        """Return the `key_of` each sample's group, or `ALONE`."""
        keys = self._stated_keys(samples).astype(np.int64)
        return np.where((keys < 0) | np.isin(keys, self._missing), ALONE, keys)

    def _chunks(self) -> Iterator[Ints]:
        for start in range(0, self._count, _AT_ONCE):
            yield np.arange(start, min(start + _AT_ONCE, self._count))

    def _write(self, file: Path) -> None:
        with atomic_write(file) as stream:
            for samples in self._chunks():
                stream.write(_rows(self.keys(samples), samples).tobytes())
            stream.flush()
            rows = np.memmap(stream, _ROW, "r+")
            rows.sort()
            rows.flush()

    def _spans(self, samples: Ints) -> tuple[Ints, Ints, Ints]:
        """Where each one's group starts in the file, where it is itself, and the group's size."""
        keys, zeros = self.keys(samples), np.zeros_like(samples)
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

    def has_a_group_of(self, size: int) -> bool:
        """Whether some group has at least that many images."""
        keys = self._sorted.view(">i8")[::2]
        for places in self._chunks():
            starts = places[places + size <= self._count]
            if np.any((keys[starts] >= 0) & (keys[starts] == keys[starts + size - 1])):
                return True
        return False

    @cached_property
    def digest(self) -> str:
        """A checksum of which images are together. The groups' names do not enter it."""
        keys, total = self._sorted.view(">i8")[::2], 0
        for places in self._chunks():
            later = places[(places > 0) & (keys[places] >= 0) & (keys[places] == keys[places - 1])]
            # A sum, because the order of the groups in the file follows their names.
            total += int(hash64(self._samples[later - 1], self._samples[later]).sum())
        return f"{total % 2**64:016x}"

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
        return f"{groups:,} from {self.origin}, and {alone:,} images alone"
