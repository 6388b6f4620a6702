"""Real processes: ranks, nodes, signals and kills."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import chdir
from pathlib import Path

import pytest

import mocofast
from mocofast.cli import main
from tests.support import (
    CHECKOUT,
    MOCOFAST,
    TORCHRUN,
    assert_same_tensors,
    finish,
    flags,
    free_port,
    losses,
    newest,
    rows,
    run_ranks,
    start,
    start_ranks,
    start_warm,
    tiny,
    wait_until,
)

KILLS = int(os.environ.get("MOCOFAST_KILLS", 3))


def job(images, out, changes=None):
    return [*MOCOFAST, "pretrain", *flags(images, out, changes)]


def test_a_run_moved_from_1_to_2_to_4_ranks_follows_the_unmoved_one(images, tmp_path):
    """Each leg starts from the unmoved run's state, since rounding differences grow fast."""
    recipe = {"train.batch_size": 32, "data.image_size": 48}
    for ranks, start_step in (2, 1), (4, 4):
        moved, stop = tmp_path / str(ranks), {"train.stop_at_step": start_step + 3}
        if ranks == 2:
            mocofast.pretrain(tiny(images, moved, recipe | {"train.stop_at_step": start_step}))
        else:
            shutil.copytree(tmp_path / "2", moved)
        unmoved = shutil.copytree(moved, tmp_path / f"unmoved{ranks}")
        mocofast.pretrain(tiny(images, unmoved, recipe | stop))
        _, errors = run_ranks(ranks, *job(images, moved, recipe | stop)[1:])
        assert f"gloo, {ranks} ranks" in errors and len(losses(moved)) == start_step + 3
        assert losses(moved) == pytest.approx(losses(unmoved), abs=1e-3)


@pytest.mark.slow
def test_kill_9_at_random_moments_loses_nothing(images, tmp_path):
    changes = {"train.stop_at_step": 4 * KILLS + 4, "train.checkpoint_every": 2, "data.workers": 1}
    killed, rng, torn_writes = tmp_path / "killed", random.Random(0), 0
    finish(start_warm(*job(images, tmp_path / "whole", changes)))

    def partial_files():
        return set(killed.glob("checkpoints/.*.partial"))

    for kill in range(KILLS):
        old_files, process = partial_files(), start_warm(*job(images, killed, changes))
        target = max(len(rows(killed)) + 1, 3 * kill + rng.randint(1, 3))
        if kill % 3 == 1:
            wait_until(lambda old=old_files: partial_files() - old, process)
        else:
            wait_until(lambda target=target: len(rows(killed)) >= target, process)
            time.sleep(rng.uniform(0, 0.2))
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, -signal.SIGKILL)
        torn_writes += bool(partial_files() - old_files)
    finish(start_warm(*job(images, killed, changes)))

    print(f"{KILLS} kills, {torn_writes} of them during a checkpoint's write")
    assert torn_writes and not partial_files()
    assert losses(killed) == losses(tmp_path / "whole")
    assert_same_tensors(newest(killed)["tensors"], newest(tmp_path / "whole")["tensors"])


def test_a_signal_to_one_rank_saves_and_stops_all(images, tmp_path):
    """Under srun's variables, and with a bad file, which is named once."""
    data = shutil.copytree(images, tmp_path / "data")
    (data / "rows/00000.jpg").write_bytes(b"")
    slurm = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_JOB_ID": "7",
    }
    port, run = str(free_port()), tmp_path / "run"
    tasks = [
        start_warm(*job(data, run), **slurm, SLURM_PROCID=n, SLURM_LOCALID=n, MASTER_PORT=port)
        for n in "01"
    ]
    wait_until(lambda: len(rows(run)) >= 12, *tasks)
    tasks[1].send_signal(signal.SIGUSR1)
    errors = "".join(finish(task, 75)[1] for task in tasks)
    assert "gloo, 2 ranks" in errors and errors.count("00000.jpg is unusable") == 1
    assert newest(run)["step"] == len(rows(run)) and not (run / "finished").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_process_group_and_a_second_job(images, tmp_path, number, capsys):
    process = start_warm(*job(images, tmp_path, {"data.workers": 1}))
    wait_until(lambda: rows(tmp_path), process)
    assert main(["pretrain", *flags(images, tmp_path)]) == 2
    assert "Another job is writing" in capsys.readouterr().err
    os.killpg(process.pid, number)
    assert "Traceback" not in finish(process, 75)[1]
    assert newest(tmp_path)["step"] == len(rows(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stuck", "dead"])
def test_a_lost_rank_ends_the_job(images, tmp_path, number):
    survivor, lost = start_ranks([job(images, tmp_path, {"train.timeout_s": 8})] * 2)
    try:
        wait_until(lambda: rows(tmp_path), survivor, lost)
        lost.send_signal(number)
        errors = finish(survivor, 1)[1]
        assert "Timeout" in errors or "Lost contact" in errors
    finally:
        lost.kill()
        lost.communicate()


def test_ranks_that_disagree_say_how(images, tmp_path):
    for process in start_ranks([job(images, tmp_path, {"train.seed": seed}) for seed in (1, 2)]):
        assert "train.seed: 1 on rank 0, 2 on rank 1" in finish(process, 2)[1]
    assert os.listdir(tmp_path) == []


def test_ranks_that_see_different_files_say_so(images, val_images, tmp_path):
    folders = iter([images, val_images])

    def start_in_next_folder(*command, **variables):
        with chdir(next(folders)):
            return start_warm(*command, **variables)

    for process in start_ranks([job(".", tmp_path)] * 2, start_in_next_folder):
        assert "disagree on the dataset" in finish(process, 2)[1]


def test_a_write_that_fails_ends_the_job_and_keeps_the_checkpoints(images, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    process = start_warm(
        *job(images, run, {"train.checkpoint_every": 1, "train.keep_checkpoints": 1})
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
    errors = finish(process, 1)[1]
    assert "earlier checkpoints are whole" in errors and "Traceback" not in errors
    assert sorted(os.listdir(run / "checkpoints")) == sorted(os.listdir(trained / "checkpoints"))
    assert_same_tensors(newest(run)["tensors"], newest(trained)["tensors"])


@pytest.mark.slow
def test_two_nodes_restart_after_a_worker_is_killed(images, tmp_path):
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"
    options = "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"
    command = job(images, tmp_path, {"train.epochs": 2, "train.checkpoint_every": 2})[1:]
    nodes = [start(*TORCHRUN, *rendezvous, *options, *command) for _ in range(2)]
    wait_until(lambda: len(rows(tmp_path)) >= 5, *nodes)
    before = losses(tmp_path)
    (worker,) = subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)]).split()
    os.kill(int(worker), signal.SIGKILL)
    errors = "".join(finish(node)[1] for node in nodes)
    assert "continuing after step" in errors and (tmp_path / "finished").exists()
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, 13))
    assert losses(tmp_path)[: len(before)] == before


@pytest.mark.parametrize(("status", "requeued"), [(75, True), (0, False), (2, False)])
def test_the_sbatch_example_requeues_only_an_interrupted_run(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        Path(tmp_path, name).write_text(f"#!/bin/sh\n{body}\n")
        Path(tmp_path, name).chmod(0o755)
    script, path = CHECKOUT / "examples/pretrain.sbatch", f"{tmp_path}:{os.environ['PATH']}"
    output, _ = finish(start("bash", script, "in", "out", PATH=path, SLURM_JOB_ID="7"), status)
    assert output == ("requeue 7\n" if requeued else "")
