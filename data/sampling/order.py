"""An epoch's order: a true permutation, evaluated only at the positions that a batch needs."""

import math
from collections.abc import Callable

import numpy as np

from mocofast.data.randomness import Ints, Purpose, hash64

_FEISTEL_ROUNDS = 8
_STREAMS = 1024
_LONGEST_RUN = 256


def random_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    return _permute(positions, count, Purpose.ORDER, seed, epoch)


def shard_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    """Interleave many sequential runs that start at random places.

    Storage sees long sequential reads, yet each sample of a batch comes from a different run.
    """
    streams = min(_STREAMS, count)
    # An epoch is cut into windows. In each, every stream reads one run of neighbouring samples.
    windows = math.ceil(count / (streams * _LONGEST_RUN))
    run_length = math.ceil(count / (streams * windows))
    keys = Purpose.SHARD_ORDER, seed, epoch

    def interleave(at: Ints) -> Ints:
        window, within = np.divmod(at, streams * run_length)
        progress, stream = np.divmod(within, streams)
        run = _permute(window * streams + stream, streams * windows, *keys)
        start = (hash64(*keys, run) % np.uint64(run_length)).astype(np.int64)
        ids: Ints = run * run_length + (start + progress) % run_length
        return ids

    return _restrict(interleave, positions, count)


ORDERS = {"random": random_order, "shards": shard_order}


def _permute(positions: Ints, count: int, *keys: int) -> Ints:
    """A Feistel network permutes all numbers of an even count of bits, whatever it hashes with."""
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1

    def feistel(values: Ints) -> Ints:
        left, right = values >> half_bits, values & mask
        for round_key in hash64(*keys, np.arange(_FEISTEL_ROUNDS)):
            left, right = right, left ^ (hash64(round_key, right).astype(np.int64) & mask)
        return left << half_bits | right

    return _restrict(feistel, positions, count)


def _restrict(permutation: Callable[[Ints], Ints], positions: Ints, count: int) -> Ints:
    """Cycle-walking: a permutation of a larger range, applied until it lands below `count`."""
    values = permutation(positions)
    outside = values >= count
    while outside.any():
        values[outside] = permutation(values[outside])
        outside = values >= count
    return values
