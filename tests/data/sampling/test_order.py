import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mocofast.data.sampling.order import ORDERS, random_order, shard_order, stream_order
from mocofast.data.sampling.sampler import Sampler
from tests.support import two_views

each_order = pytest.mark.parametrize("order", ORDERS)


@each_order
@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(count=st.integers(1, 5000), seed=st.integers(0, 2**31 - 1), epoch=st.integers(0, 800))
def test_an_epoch_is_a_permutation(order, count, seed, epoch):
    assert sorted(ORDERS[order](np.arange(count), count, seed, epoch)) == list(range(count))


def test_shard_order_is_a_permutation_over_several_windows():
    count = 600_011
    assert np.array_equal(np.sort(shard_order(np.arange(count), count, 0, 0)), np.arange(count))


def test_every_sample_is_equally_likely_to_come_first():
    firsts = [random_order(np.array([0]), 10, 0, epoch)[0] for epoch in range(1000)]
    chi_square = ((np.bincount(firsts, minlength=10) - 100) ** 2 / 100).sum()
    assert chi_square < 27.9  # 9 degrees of freedom, p = 0.001


@each_order
def test_batches_of_a_class_sorted_dataset_mix_all_classes(order):
    sampler = Sampler(count=1_000_003, batch_size=256, groups=two_views(), order=order)
    for step in (0, 1, 1000, sampler.steps_per_epoch - 1, sampler.steps_per_epoch):
        assert len(set(sampler.plan(step).ids * 10 // sampler.count)) == 10


def test_shard_order_reads_on_from_where_it_was():
    ids = shard_order(np.arange(1024 * 20), 1_000_000, 0, 0)
    assert np.mean(ids[1024:] == ids[:-1024] + 1) > 0.98


@each_order
def test_a_billion_images_take_little_memory(order):
    tracemalloc.start()
    sampler = Sampler(count=10**9, batch_size=4096, groups=two_views(), order=order)
    ids = np.concatenate([sampler.plan(step).ids for step in (0, 100_000, 244_139)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert len(set(ids)) == len(ids) and 0.99e9 < ids.max() < 1e9


def test_ranks_split_one_global_plan():
    def plan(rank, ranks):
        return Sampler(count=99, batch_size=8, groups=two_views(), rank=rank, ranks=ranks).plan(20)

    whole, parts = plan(0, 1), [plan(rank, 4) for rank in range(4)]
    for pick in (lambda p: p.ids, lambda p: p.programs, lambda p: p.crops.draws):
        assert np.array_equal(pick(whole), np.concatenate([pick(part) for part in parts]))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(count=st.integers(1, 9000), streams=st.integers(1, 20), epoch=st.integers(0, 800))
def test_stream_order_is_a_permutation(count, streams, epoch):
    assert sorted(stream_order(np.arange(count), count, 3, epoch, streams)) == list(range(count))


def test_stored_runs_orders_are_pinned():
    at = np.array([0, 1, 5000, 299_999])
    assert random_order(at, 300_000, 1, 2).tolist() == [202551, 221454, 219012, 261601]
    assert shard_order(at, 300_000, 1, 2).tolist() == [200436, 73723, 181088, 213604]
    assert stream_order(at, 300_000, 1, 2, 64).tolist() == [259757, 259712, 267971, 215369]


def test_each_run_is_announced_well_before_it_is_read_but_not_past_the_last_epoch():
    keys = {"order": "shards", "streams": 64, "epochs": 1}
    sampler = Sampler(count=40_003, batch_size=512, groups=two_views(), **keys)
    announced, read = {}, {}
    for step, plan in enumerate(map(sampler.plan, range(sampler.steps_per_epoch))):
        assert {epoch for _, epoch in plan.runs} == {0}
        announced = dict.fromkeys((run for run, _ in plan.runs), step) | announced
        read = dict.fromkeys((plan.ids // 128).tolist(), step) | read
    assert all(announced[run] <= step - 10 for run, step in read.items() if step > 10)


def test_if_the_streams_are_a_multiple_of_the_batch_a_run_belongs_to_one_rank():
    runs = (stream_order(np.arange(40_000), 40_003, 0, 0, 64) // 128).reshape(-1, 2, 16)
    assert len(np.unique(runs[:, 0])) + len(np.unique(runs[:, 1])) < 1.08 * 40_003 / 128
