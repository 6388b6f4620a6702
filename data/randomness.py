"""Random numbers as pure functions of their keys, the same on any rank and any NumPy."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Purpose(IntEnum):
    """Keeps the streams apart. Stored runs depend on these values."""

    ORDER = 1
    AUGMENT = 2
    SHUFFLE = 3
    REPLACEMENT = 4
    SHARD_ORDER = 5
    TURN = 6
    DROPOUT = 7
    STREAM_ORDER = 8
    PARTNER = 9
    TRANSFORM = 10


def hash64(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Fold the keys, which broadcast, through SplitMix64's mixing function."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*keys: ArrayLike) -> Floats:
    """Numbers in [0, 1)."""
    return (hash64(*keys) >> np.uint64(11)).astype(np.float64) / 2**53
