"""Groups of related images, such as those of one patient, scene or clip, used as positive pairs.

All samples are sorted by their group in one file, which is memory-mapped and never read whole.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mocofast.base.files import atomic_write, cache_folder, locked
from mocofast.data.randomness import Floats, Ints, hash64

ALONE = -1  # The key or ID of a sample that is in no group.
# A function that maps samples to the `key_of` their groups' names, or to a negative number for a
# sample with no group.
Keys = Callable[[Ints], Ints]

_AT_ONCE = 1 << 20
# A row of the sorted file is a key and a sample number. Both are big-endian, so that the bytes sort
# as the numbers do.
_ROW = np.dtype("S16")
_NAME_OF_A_KEY = re.compile("key:[0-3][0-9a-f]{15}")
# The placeholders that tables commonly use for an unknown value.
_MISSING = (
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "none", "null", "nil", "\\n", "undefined"),
    *("unknown", "missing", "not available", "-", "--", "---", "\u2013", "\u2014", "?", "."),
)


def key_of(value: str) -> int:
    """Return the integer key of a group of related images: a hash of its name, `value`.

    A name has the same key in every dataset. An empty name gives `ALONE`, and a name made by
    `name_of` gives its original key.
    """
    if value.startswith("key:") and _NAME_OF_A_KEY.fullmatch(value):
        return int(value.removeprefix("key:"), 16)
    digest = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 2 if value else ALONE


def name_of(key: int) -> str:
    """Return a stand-in name for a group of related images, which `key_of` maps back to `key`.

    Packing needs it when the source's index has kept only the keys, and not the names.
    """
    return f"key:{key:016x}"


def _is_missing(name: str) -> bool:
    """Return whether a name is a placeholder for an unknown value, such as `NA` or `unknown`.

    The last part of a path is tested too, because a name that comes from a folder includes its
    parents, as in `benign/unknown`.
    """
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
    """The assignment of a dataset's samples to groups of related images, such as one patient's.

    `keys` maps samples to the hashes of their groups' names. A sample whose key is in `missing`, by
    default the keys of placeholders such as `NA`, belongs to no group.
    """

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
        """Build the groups of related images from the groups' names.

        `places` maps samples to their indices in `names`, or to -1 for a sample with no name.
        """
        keys = np.array([*map(key_of, names), ALONE], np.int64)
        missing = map(key_of, filter(_is_missing, names))
        return cls(count, lambda samples: keys[places(samples)], origin, missing)

    def with_missing_values_as_groups(self) -> "Groups":
        """Return a copy in which placeholders such as `NA` count as real names of groups.

        This is for resuming a stored run that treated them that way.
        """
        return Groups(self._count, self._stated_keys, self.origin, missing=())

    def keys(self, samples: Ints) -> Ints:
        """Return the hashed name of each sample's group of related images, or `ALONE` for none."""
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
        """Locate each sample's group of related images in the file that is sorted by group.

        Return three arrays: the group's first row, the sample's own row, and the group's size.
        """
        keys, zeros = self.keys(samples), np.zeros_like(samples)
        bounds = _rows(keys, zeros), _rows(keys, samples), _rows(keys + 1, zeros)
        start, own, end = map(self._sorted.searchsorted, bounds)
        return start, own, np.where(keys < 0, 1, end - start)

    def ids(self, samples: Ints) -> Ints:
        """Return an ID for each sample's group of related images, or `ALONE` if it has no partner.

        The ID is the number of the group's first sample, so it does not depend on how the index
        stored the group's name.
        """
        start, _, size = self._spans(samples)
        return np.where(size > 1, self._samples[start], ALONE).astype(np.int64)

    def partners(self, samples: Ints, draws: Floats) -> Ints:
        """Return for each sample another one, chosen uniformly from its group of related images.

        `draws` holds a random number in [0, 1) for each. A sample that is alone gets itself.
        """
        start, own, size = self._spans(samples)
        place = start + (own - start + 1 + (draws * (size - 1)).astype(np.int64)) % size
        return np.where(size > 1, self._samples[place], samples).astype(np.int64)

    def has_a_group_of(self, size: int) -> bool:
        """Return whether any group of related images has at least `size` images."""
        keys = self._sorted.view(">i8")[::2]
        for places in self._chunks():
            starts = places[places + size <= self._count]
            if np.any((keys[starts] >= 0) & (keys[starts] == keys[starts + size - 1])):
                return True
        return False

    @cached_property
    def digest(self) -> str:
        """A checksum of which images are grouped together. It ignores the groups' names."""
        keys, total = self._sorted.view(">i8")[::2], 0
        for places in self._chunks():
            later = places[(places > 0) & (keys[places] >= 0) & (keys[places] == keys[places - 1])]
            # A sum ignores the order of the groups in the file, which depends on their names.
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
