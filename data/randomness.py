"""Stateless random numbers, computed by hashing keys such as the seed and the step.

The same keys give the same numbers on every rank and with every version of NumPy.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Purpose(IntEnum):
    """What a random draw is for. It is hashed with the other keys, so that uses are independent.

    Do not change these values: stored runs need them to resume with the same draws.
    """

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
    """Hash the integer keys to uint64 with SplitMix64's mixing function. The keys broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*keys: ArrayLike) -> Floats:
    """Return uniform random numbers in [0, 1) that depend only on the keys, which broadcast."""
    return (hash64(*keys) >> np.uint64(11)).astype(np.float64) / 2**53
