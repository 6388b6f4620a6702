"""An epoch's order: a true permutation, evaluated only at the positions that a batch needs."""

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
    windows = -(-count // (streams * _LONGEST_RUN))
    run_length = -(-count // (streams * windows))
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
    while (outside := values >= count).any():
        values[outside] = permutation(values[outside])
    return values
