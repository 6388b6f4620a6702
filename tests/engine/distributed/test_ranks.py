import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from mocofast.engine.distributed import ranks as ranks_module
from mocofast.engine.distributed.rendezvous import agree_on_attempt, slurm_environment
from tests.support import (
    finish,
    run_ranks,
    start,
    start_ranks,
)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_agree_with_each_other_and_with_the_transcription(ranks):
    output, _ = run_ranks(ranks, "-m", "tests.engine.training.against_transcription")
    assert output.count("agrees") == ranks


def test_each_attempt_on_one_store_gets_a_name_of_its_own():
    store = dist.HashStore()
    store.set("asking/2", "a rank that died while it joined")
    with ThreadPoolExecutor(3) as pool:
        attempts = [
            set(pool.map(lambda rank: agree_on_attempt(store, rank, 3, 60), range(3)))
            for _ in range(2)
        ]
    assert [len(names) for names in attempts] == [1, 1] and attempts[0] != attempts[1]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu7", "gpu7"), ("a[08-11,15],b2", "a08"), ("r[1,3]-n[01-04]", "r1-n01"), ("x,y[1-2]", "x")],
)
def test_slurms_variables(nodes, first):
    task = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "123456"}
    assert slurm_environment(task | {"SLURM_NTASKS": "16"}) == {}
    task |= {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NODELIST": nodes}
    assert slurm_environment(task | {"RANK": "0"}) == {}
    assert list(slurm_environment(task).values()) == ["9", "1", "16", first, "23456"]


@pytest.mark.parametrize("launcher", [{}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}])
def test_nccl_starts_with_no_right_to_end_a_rank_that_saves(monkeypatch, launcher):
    """torch reads the variable when the group is made. torchrun sets it, and srun does not."""
    seen = []
    monkeypatch.setattr(os, "environ", {"RANK": "0"} | launcher)
    monkeypatch.setattr(ranks_module, "local_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(ranks_module, "connect", lambda *_: seen.append(dict(os.environ)))
    with ranks_module.join_ranks():
        assert seen[0]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"


@pytest.mark.slow
def test_no_thread_of_the_group_outlives_an_error():
    """Such a thread can abort the process as Python exits, in place of the stated status."""
    code = """
import contextlib, pathlib, mocofast.engine.training.trainer
from mocofast.engine.distributed.ranks import join_ranks
def threads():
    return [p.read_text() for p in pathlib.Path("/proc/self/task").glob("*/comm")]
with contextlib.suppress(mocofast.UsageError), join_ranks() as ranks:
    ranks.any(False)  # A thread names itself only once it runs.
    assert any("gloo" in name for name in threads())
    ranks.require_agreement({"rank": ranks.rank}, "anything")
assert not any("gloo" in name for name in threads()), threads()
"""
    for process in start_ranks([[sys.executable, "-c", code]] * 2, start):
        finish(process)


def test_ranks_wait_for_a_busy_leader_past_the_time_out_but_not_for_a_dead_one():
    code = """
import datetime, os, time, torch.distributed as dist
from mocofast.engine.distributed.ranks import join_ranks
with join_ranks() as ranks:
    ranks.any(False)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    print(ranks.on_leader(lambda: time.sleep(3) or "indexed"), flush=True)
    ranks.on_leader(lambda: time.sleep(0.5) or os._exit(9))
"""
    leader, other = start_ranks([[sys.executable, "-c", code]] * 2)
    assert finish(leader, 9)[0] == "indexed\n"
    output, errors = finish(other, 1)
    assert output == "indexed\n" and "Lost contact" in errors
