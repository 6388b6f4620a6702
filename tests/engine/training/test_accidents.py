"""Good weights reach the disk, and nothing hangs. MOCOFAST_REPEATS=20 repeats the racy cases."""

import os
import shlex
import shutil
import signal
import subprocess

import pytest

import mocofast
from mocofast.data.backends.choice import why_unavailable
from tests.engine.steps import ALONE
from tests.forked import Forked
from tests.support import (
    MOCOFAST,
    cli,
    finish,
    flags,
    losses,
    newest,
    rows,
    start,
    tiny,
    wait_until,
)

repeated = pytest.mark.parametrize("_", range(int(os.environ.get("MOCOFAST_REPEATS", 1))))
IMPATIENT = "from mocofast.base import outages; outages.OUTAGE_S = 0.5"


def job(images, out, changes=None):
    return ["pretrain", *flags(images, out, {"data.workers": 1} | (changes or {}))]


def running(images, out, changes=None, prelude=""):
    process = Forked(job(images, out, changes), prelude)
    process.wait_for(process.steps)
    return process


def assert_saved(run):
    assert [row["step"] for row in rows(run)] == list(range(1, newest(run)["step"] + 1))


@pytest.fixture(scope="module")
def undisturbed(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    mocofast.pretrain(tiny(images, out, {"train.stop_at_step": 8}))
    yield losses(out)
    shutil.rmtree(out)


@pytest.mark.slow
@repeated
def test_ctrl_c_on_a_pipeline_into_tee(images, tmp_path, _):
    command = shlex.join([*MOCOFAST, *job(images, tmp_path / "run")])
    shell = start(
        "bash", "-c", f"trap : INT; {command} 2>&1 | tee {tmp_path}/log; exit $PIPESTATUS"
    )
    wait_until(lambda: rows(tmp_path / "run"), shell)
    os.killpg(shell.pid, signal.SIGINT)
    finish(shell, 75)
    assert_saved(tmp_path / "run")


@repeated
@pytest.mark.parametrize("accident", ["closed pipe", "SIGHUP", "both"])
def test_a_dead_terminal_costs_no_step(images, tmp_path, accident, _):
    process = running(images, tmp_path)
    if accident != "SIGHUP":
        process.pipe.close()
    if accident != "closed pipe":
        os.killpg(process.pid, signal.SIGHUP)
    assert process.status() == 75
    assert_saved(tmp_path)


def test_under_nohup_a_hangup_is_ignored(images, tmp_path):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    process = running(images, tmp_path, {"train.stop_at_step": 8}, nohup)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.status() == 0 and len(rows(tmp_path)) == 8


@repeated
def test_a_killed_worker_is_replaced(images, undisturbed, tmp_path, _):
    process = running(images, tmp_path, {"train.stop_at_step": 8, "data.workers": 2})
    os.kill(process.others_in_group()[-1], signal.SIGKILL)
    assert process.status() == 0 and "start again" in process.output
    assert losses(tmp_path) == undisturbed


def test_workers_that_keep_dying_end_the_run_saved(images, tmp_path):
    dies = (
        "from mocofast.data.sampling.sampler import Sampler\n"
        "Sampler.plan = lambda self, n, plan=Sampler.plan: os._exit(9) if n == 3 else plan(self, n)"
    )
    process = Forked(job(images, tmp_path), dies)
    assert process.status() == 1 and "Traceback" not in process.output
    assert newest(tmp_path)["step"] == 3


def test_workers_end_with_a_parent_that_is_killed(images, tmp_path):
    process = running(images, tmp_path)
    assert process.others_in_group()
    os.kill(process.pid, signal.SIGKILL)
    assert process.status() == -signal.SIGKILL


@pytest.mark.parametrize(("backend", "workers"), [("cpu", 0), ("cpu", 1), ("dali", 1)])
def test_a_short_outage_changes_no_loss(images, tmp_path, backend, workers):
    if reason := why_unavailable(backend, ALONE.device):
        pytest.skip(reason)
    data = shutil.copytree(images, tmp_path / "data")
    changes = {"train.stop_at_step": 9, "data.backend": backend, "data.workers": workers}
    process = running(data, tmp_path / "run", changes)
    data.rename(tmp_path / "away")
    process.wait_for(lambda: "Waiting up to" in process.output)
    (tmp_path / "away").rename(data)
    mocofast.pretrain(tiny(images, tmp_path / "alone", changes))
    assert process.status() == 0 and rows(tmp_path / "run", "unusable.jsonl") == []
    assert losses(tmp_path / "run") == losses(tmp_path / "alone")


def test_a_short_outage_of_the_run_folder_loses_nothing(images, undisturbed, tmp_path):
    process = running(images, tmp_path / "run", {"train.stop_at_step": 8})
    (tmp_path / "run").rename(tmp_path / "away")
    process.wait_for(lambda: "Waiting up to" in process.output)
    (tmp_path / "away").rename(tmp_path / "run")
    assert process.status() == 0 and losses(tmp_path / "run") == undisturbed
    assert_saved(tmp_path / "run")


def test_a_long_outage_on_one_rank_makes_the_other_save(images, tmp_path):
    """Each rank finds the dataset under the same relative name, on storage of its own."""
    for rank in "01":
        shutil.copytree(images, tmp_path / rank / "data")
    prelude = f"{IMPATIENT}; os.chdir('{tmp_path}/' + os.environ['RANK'])"
    leader, other = Forked.ranks([job("data", tmp_path / "run")] * 2, prelude)
    leader.wait_for(leader.steps)
    (tmp_path / "1/data").rename(tmp_path / "away")
    assert (leader.status(), other.status()) == (1, 1)
    assert all("storage is mounted" in rank.output for rank in (leader, other))
    assert_saved(tmp_path / "run")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_during_an_outage_saves_and_asks_to_be_continued(images, tmp_path, ranks):
    data = shutil.copytree(images, tmp_path / "data")
    # On two ranks, the one that gets the signal is not the one that waits for its storage.
    for rank in "01":
        (tmp_path / rank).mkdir()
        (tmp_path / rank / "data").symlink_to(data if int(rank) == ranks - 1 else images)
    prelude = f"os.chdir('{tmp_path}/' + os.environ.get('RANK', '0'))"
    prelude += f"; {IMPATIENT}" if ranks == 2 else ""
    processes = Forked.ranks([job("data", tmp_path / "run", {"data.workers": 0})] * ranks, prelude)
    processes[0].wait_for(processes[0].steps)
    data.rename(tmp_path / "away")
    processes[-1].wait_for(lambda: "Waiting up to" in processes[-1].output)
    os.kill(processes[0].pid, signal.SIGTERM)
    assert [process.status() for process in processes] == [75] * ranks
    assert_saved(tmp_path / "run")


def test_the_leader_saves_when_another_rank_is_killed(images, tmp_path):
    leader, other = Forked.ranks([job(images, tmp_path)] * 2)
    leader.wait_for(leader.steps)
    os.kill(other.pid, signal.SIGKILL)
    assert leader.status() == 1 and "Lost contact" in leader.output
    assert_saved(tmp_path)


def test_half_of_an_update_is_never_saved(images, tmp_path, monkeypatch):
    def fail_from_now_on(row):
        monkeypatch.setattr(
            "mocofast.engine.training.method_step.Update.commit", lambda *args: 1 / 0
        )

    with pytest.raises(ZeroDivisionError):
        mocofast.pretrain(tiny(images, tmp_path), on_metrics=fail_from_now_on)
    assert len(rows(tmp_path)) == 1 and not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize("step", [0, 6])
def test_a_signal_during_the_monitor_cuts_it_short(images, val_images, tmp_path, step):
    if step:
        mocofast.pretrain(tiny(images, tmp_path, {"train.stop_at_step": 4}))
    slow = (
        "import time; from mocofast.engine.evaluation.features import ImageSet\n"
        "ImageSet.usable_rows = lambda *a, rows=ImageSet.usable_rows: "
        "print('monitoring') or time.sleep(0.5) or rows(*a)"
    )
    monitor = {"monitor.train": images, "monitor.val": val_images}
    leader, other = Forked.ranks([job(images, tmp_path, monitor)] * 2, slow)
    other.wait_for(lambda: "monitoring" in other.output)
    os.kill(other.pid, signal.SIGTERM)
    assert (leader.status(), other.status()) == (75, 75)
    assert not any("knn_top1" in row for row in rows(tmp_path))
    assert len(rows(tmp_path)) == step and (step == 0 or newest(tmp_path)["step"] == step)


@pytest.mark.slow
def test_a_full_dev_shm_is_no_obstacle(images, tmp_path):
    mount = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
    if subprocess.run(["unshare", "-m", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    command = shlex.join([*MOCOFAST, *job(images, tmp_path, {"train.stop_at_step": 2})])
    finish(start("unshare", "-m", "sh", "-c", f"{mount} && {command}"))
    assert len(losses(tmp_path)) == 2


@pytest.mark.parametrize("line", [b'{"step": 2, "lo', b"\xff\0\0", b"[1]", b"{}"])
def test_a_broken_line_of_metrics_is_only_a_warning(images, trained, tmp_path, line, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    first, _, *rest = (run / "metrics.jsonl").read_bytes().split(b"\n")
    (run / "metrics.jsonl").write_bytes(b"\n".join([first, line, *rest]))
    cli("report", run, "--out", tmp_path / "report.html")
    assert "Line 2 of" in capsys.readouterr().err
    if line == b"{}":
        mocofast.pretrain(tiny(images, run, {"train.stop_at_step": 5}))
        assert [row["step"] for row in rows(run)] == [1, 3, 4, 5]
