"""The sbatch example on a real SLURM: run it with MOCOFAST_SLURM=1 where `sbatch` works.

The cluster must offer the example's 8 GPUs on one node, real or not, and set KillOnBadExit=1.
"""

import os
import subprocess
import time

import pytest

from tests.support import CHECKOUT, TINY, environment, rows

pytestmark = pytest.mark.skipif("MOCOFAST_SLURM" not in os.environ, reason="set MOCOFAST_SLURM=1")


def slurm(*command):
    done = subprocess.run([*map(str, command)], env=environment(), capture_output=True, check=True)
    return done.stdout.decode().strip()


def test_the_example_saves_requeues_and_finishes(images, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.2)

    def state():
        return slurm("scontrol", "--oneliner", "show", "job", job)

    run, keys = tmp_path / "run", [f"--{key}={value}" for key, value in TINY.items()]
    options = "--parsable", "--ntasks-per-node=2", f"--output={tmp_path}/log"
    script = CHECKOUT / "examples/pretrain.sbatch"
    job = slurm("sbatch", *options, script, images, run, *keys, "--train.epochs=8")
    try:
        wait_for(lambda: len(rows(run)) >= 3)
        slurm("scancel", "--signal=USR1", job)
        wait_for(lambda: "Restarts=1" in state() and "JobState=PENDING" in state())
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # Past the two minutes' pause.
        wait_for(lambda: "JobState=COMPLETED" in state())
    finally:
        subprocess.run(["scancel", job])
    log = (tmp_path / "log").read_text()
    assert "gloo, 2 ranks" in log and "continuing after step" in log
    assert [row["step"] for row in rows(run)] == list(range(1, 49)) and (run / "finished").exists()
