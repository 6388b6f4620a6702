"""The threads of a run on a CPU. Their speed is a benchmark: `mocofast bench cpu`."""

import itertools
import os
import threading

import pytest
import torch

import mocofast
from mocofast.engine import cpu_threads
from mocofast.engine.cpu_threads import sharing_the_cores
from tests.support import assert_same_tensors, newest, tiny, wait_until

CORES = len(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(CORES < 2, reason="it needs two cores")


@pytest.fixture
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(CORES)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("default_threads")
@pytest.mark.parametrize("set_by", ["nobody", "the environment", "torch.set_num_threads"])
def test_the_count_follows_a_quota_unless_the_user_has_set_it(monkeypatch, set_by):
    for module in "engine.cpu_threads", "data.parallel.workers":
        monkeypatch.setattr(f"mocofast.{module}.processor_quota", lambda: 1.0)
    if set_by == "the environment":
        monkeypatch.setenv("OMP_NUM_THREADS", str(CORES))
    if set_by == "torch.set_num_threads":
        torch.set_num_threads(CORES + 1)
    before = torch.get_num_threads()
    with sharing_the_cores():
        assert torch.get_num_threads() == (1 if set_by == "nobody" else before)
    assert torch.get_num_threads() == before


@pytest.mark.usefixtures("default_threads")
def test_an_idle_team_outnumbers_the_cores_only_while_threads_wait_for_one(monkeypatch):
    def threads():
        return len(os.listdir("/proc/self/task"))

    def seconds_waited():
        return {"main": next(clock) if is_busy.is_set() else 0}

    is_busy, clock = threading.Event(), itertools.count()
    is_busy.set()
    monkeypatch.setattr(cpu_threads, "_SECONDS_BETWEEN_CHECKS", 0.001)
    monkeypatch.setattr(cpu_threads, "_seconds_waited", seconds_waited)
    torch.ones(1 << 20).sum()  # torch's own team starts.
    alone = threads()
    with sharing_the_cores():
        for _ in range(2):
            is_busy.set()
            wait_until(lambda: threads() >= alone + CORES + 2)
            is_busy.clear()
            wait_until(lambda: threads() <= alone + 1)
    wait_until(lambda: threads() <= alone)


@pytest.mark.usefixtures("default_threads")
def test_a_busy_machine_changes_no_bit_of_a_run(images, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_threads, "_SECONDS_BETWEEN_CHECKS", 0.001)
    for name, waited in ("busy", dict), ("calm", lambda: {"main": 0}):
        monkeypatch.setattr(cpu_threads, "_seconds_waited", waited)
        mocofast.pretrain(tiny(images, tmp_path / name, {"train.stop_at_step": 2}))
    assert_same_tensors(*(newest(tmp_path / name)["tensors"] for name in ("busy", "calm")))
