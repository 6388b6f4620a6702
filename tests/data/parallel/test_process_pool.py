import gc
import os

import numpy as np
import pytest
import torch

from mocofast.data.parallel.process_pool import map_in_processes


def test_results_keep_their_order_and_their_arrays():
    def work(count):
        return torch.arange(count), np.full(count + 1, count % 256, np.uint8)

    counts = [3, 100_001, 0, 70_001, 9] * 2
    for count, (tensor, array) in zip(counts, map_in_processes(work, counts, 2), strict=True):
        assert torch.equal(tensor, work(count)[0]) and np.array_equal(array, work(count)[1])


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_in_processes(lambda n: 1 / n, [1, 0], 1))


def test_a_worker_leaves_its_parents_garbage_alone():
    """A dead DALI pipeline is such garbage, and would wait for threads that were not forked."""
    freed_in = []

    class Garbage:
        def __del__(self):
            freed_in.append(os.getpid())

    def collect(_):
        gc.collect()
        return freed_in

    gc.collect()
    garbage = Garbage()
    garbage.itself = garbage
    del garbage
    assert list(map_in_processes(collect, [0], 1)) in ([[]], [[os.getpid()]])
