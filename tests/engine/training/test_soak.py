"""Many mixed faults in one run. `MOCOFAST_FAULTS=100 pytest -s -k soak` is the long form."""

import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest

from tests.forked import Forked
from tests.support import assert_same_tensors, flags, losses, newest, rows

FAULTS = int(os.environ.get("MOCOFAST_FAULTS", 3))
KINDS = ["kill -9", "killed worker", "SIGTERM", "outage", "closed pipe", "SIGHUP"]


def waits(ranks):
    return sum(rank.output.count("Waiting up to") for rank in ranks)


def strike(kind, ranks, data, run, rng):
    """Returns whether the job goes on."""
    victim = rng.choice(ranks)
    if kind == "killed worker":
        victim.wait_for(victim.others_in_group)
        seen = victim.output.count("start again")
        os.kill(victim.others_in_group()[0], signal.SIGKILL)
        victim.wait_for(lambda: victim.output.count("start again") > seen)
    elif kind == "outage":
        seen = waits(ranks)
        away = data.rename(data.with_name("away"))
        ranks[0].wait_for(lambda: waits(ranks) > seen)
        time.sleep(rng.uniform(0, 0.5))
        away.rename(data)
    elif kind == "kill -9":
        os.kill(victim.pid, signal.SIGKILL)
        assert [rank.status() for rank in ranks] == [-9 if r is victim else 1 for r in ranks]
    else:
        if kind == "closed pipe":
            ranks[0].pipe.close()
        else:
            os.killpg(victim.pid, signal.Signals[kind])
        assert {rank.status() for rank in ranks} == {75}
        assert newest(run)["step"] == len(rows(run))
    goes_on = kind in ("killed worker", "outage")
    if goes_on:  # Past the batches that were loaded ahead, so that the next fault finds a worker.
        before = ranks[0].steps()
        ranks[0].wait_for(lambda: ranks[0].steps() > before + 1)
    return goes_on


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_a_soak_of_faults_changes_nothing(images, tmp_path, size):
    data, run, rng = (
        shutil.copytree(images, tmp_path / "data"),
        tmp_path / "run",
        random.Random(size),
    )

    def launch(out, changes):
        recipe = {"data.workers": 1, "train.epochs": 1000, "data.image_size": 17} | changes
        return Forked.ranks([["pretrain", *flags(data, out, recipe)]] * size)

    kinds = (KINDS * FAULTS)[3 * (size - 1) :][:FAULTS]
    rng.shuffle(kinds)
    ranks = None
    for kind in [*kinds, "SIGTERM"]:
        ranks = ranks or launch(run, {"train.checkpoint_every": 5})
        leader, before = ranks[0], ranks[0].steps()
        leader.wait_for(lambda leader=leader, before=before: leader.steps() > before)
        time.sleep(rng.uniform(0, 0.3))
        if not strike(kind, ranks, data, run, rng):
            ranks = None

    last = len(rows(run))
    assert {rank.status() for rank in launch(tmp_path / "alone", {"train.stop_at_step": last})} == {
        0
    }
    print(f"{size} ranks, {last} steps, {dict(Counter(kinds))}")
    assert losses(run) == losses(tmp_path / "alone") and rows(run, "unusable.jsonl") == []
    assert_same_tensors(newest(run)["tensors"], newest(tmp_path / "alone")["tensors"])
