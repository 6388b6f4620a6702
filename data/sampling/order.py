"""An epoch's order: a true permutation, evaluated only at the positions that a batch needs."""

import math
from collections.abc import Callable

import numpy as np

from mocofast.data.randomness import Ints, Purpose, hash64

_FEISTEL_ROUNDS = 8
_STREAMS = 1024
_LONGEST_RUN = 256
RUN_LENGTH = 128  # The neighbours that one read fetches. Stored runs depend on it.


def random_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    return _permute(positions, count, Purpose.ORDER, seed, epoch)


def stream_order(positions: Ints, count: int, seed: int, epoch: int, streams: int) -> Ints:
    """Shuffle the runs of neighbours, and read `streams` of them at a time, in turn.

    So an epoch is a row of windows, and a cache need hold only the current one and the next.
    """
    whole_runs, rest = divmod(count, RUN_LENGTH)
    if count <= streams * RUN_LENGTH:
        return random_order(positions, count, seed, epoch)
    keys = Purpose.STREAM_ORDER, seed, epoch

    # The place in the shuffled runs, laid end to end. Each stream has a stretch of its window.
    size = window_size(count, streams)
    window, within = np.divmod(positions, size)
    progress, stream = np.divmod(within, streams)
    length, longer = np.divmod(np.minimum(size, count - window * size), streams)
    place = window * size + stream * length + np.minimum(stream, longer) + progress

    # The dataset's last run is short. It goes between two whole ones.
    gap = int(hash64(*keys)[0] % np.uint64(whole_runs)) * RUN_LENGTH
    slot, offset = np.divmod(np.where(place < gap + rest, place, place - rest), RUN_LENGTH)
    run = _permute(slot, whole_runs, *keys)
    # An odd stride reorders a run, so that other neighbours share a batch in each epoch.
    stride, start = (hash64(*keys, run, n).astype(np.int64) % RUN_LENGTH for n in range(2))
    ids: Ints = run * RUN_LENGTH + ((stride | 1) * offset + start) % RUN_LENGTH
    ids = np.where((gap <= place) & (place < gap + rest), count - rest + place - gap, ids)
    return ids


def window_size(count: int, streams: int) -> int:
    """The samples in each of an epoch's windows but the last, which may have a few less."""
    windows = math.ceil(count / (streams * RUN_LENGTH))
    return streams * math.ceil(count / (streams * windows))


def shard_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    """Interleave many sequential runs that start at random places.

    It is the order of stored runs that have no `data.streams`.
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
