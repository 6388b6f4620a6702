"""The order of the samples in an epoch.

Each order is a true permutation, but it is computed only at the positions that a batch needs.
"""

import math
from collections.abc import Callable

import numpy as np

from mocofast.data.randomness import Ints, Purpose, hash64

_FEISTEL_ROUNDS = 8
_STREAMS = 1024
_LONGEST_RUN = 256
# A run is this many consecutive samples, which one read fetches together. The order of stored
# training runs depends on this value.
RUN_LENGTH = 128


def random_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    """Return the samples at these `positions` of an epoch's random shuffle of `count` samples."""
    return _permute(positions, count, Purpose.ORDER, seed, epoch)


def stream_order(positions: Ints, count: int, seed: int, epoch: int, streams: int) -> Ints:
    """Return the samples at these `positions` of an epoch, in an order that suits slow storage.

    The dataset is cut into runs of `RUN_LENGTH` consecutive samples. The runs are shuffled, and
    `streams` of them are read at a time, interleaved. So an epoch is a sequence of windows, each
    with up to `streams` runs' worth of samples, and a cache need hold only the current window and
    the next.
    """
    whole_runs, rest = divmod(count, RUN_LENGTH)
    if count <= streams * RUN_LENGTH:
        return random_order(positions, count, seed, epoch)
    keys = Purpose.STREAM_ORDER, seed, epoch

    # Find each position's place in the shuffled runs, laid end to end. Each stream reads one
    # contiguous stretch of its window.
    size = window_size(count, streams)
    window, within = np.divmod(positions, size)
    progress, stream = np.divmod(within, streams)
    length, longer = np.divmod(np.minimum(size, count - window * size), streams)
    place = window * size + stream * length + np.minimum(stream, longer) + progress

    # The dataset's last run may be short. It is inserted before a random whole run.
    gap = int(hash64(*keys)[0] % np.uint64(whole_runs)) * RUN_LENGTH
    slot, offset = np.divmod(np.where(place < gap + rest, place, place - rest), RUN_LENGTH)
    run = _permute(slot, whole_runs, *keys)
    # An odd stride permutes a run, so that different samples share a batch in each epoch.
    stride, start = (hash64(*keys, run, n).astype(np.int64) % RUN_LENGTH for n in range(2))
    ids: Ints = run * RUN_LENGTH + ((stride | 1) * offset + start) % RUN_LENGTH
    ids = np.where((gap <= place) & (place < gap + rest), count - rest + place - gap, ids)
    return ids


def window_size(count: int, streams: int) -> int:
    """Return the number of samples in a window: the part of an epoch that is read interleaved.

    `stream_order` cuts an epoch into such windows. The last one may have a few samples fewer.
    """
    windows = math.ceil(count / (streams * RUN_LENGTH))
    return streams * math.ceil(count / (streams * windows))


def shard_order(positions: Ints, count: int, seed: int, epoch: int) -> Ints:
    """Return the samples at these `positions` of an epoch that interleaves many sequential reads.

    Each read covers a run of consecutive samples, and starts at a random place. This order serves
    stored training runs that have `data.order=shards` but no `data.streams`.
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
    """Map `positions` through a pseudo-random permutation of `range(count)` that `keys` determine.

    It uses a Feistel network, which permutes all numbers of an even bit width whatever its hash
    function is. Results of `count` or more are mapped again until they are in range.
    """
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1

    def feistel(values: Ints) -> Ints:
        left, right = values >> half_bits, values & mask
        for round_key in hash64(*keys, np.arange(_FEISTEL_ROUNDS)):
            left, right = right, left ^ (hash64(round_key, right).astype(np.int64) & mask)
        return left << half_bits | right

    return _restrict(feistel, positions, count)


def _restrict(permutation: Callable[[Ints], Ints], positions: Ints, count: int) -> Ints:
    """Restrict a permutation of a larger range to `range(count)`, and apply it to `positions`.

    This is cycle-walking: the permutation is applied again to each value until it is below `count`.
    """
    values = permutation(positions)
    outside = values >= count
    while outside.any():
        values[outside] = permutation(values[outside])
        outside = values >= count
    return values
