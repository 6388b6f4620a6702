"""`--dry_run` and `train.minutes`, on a clock that only the steps and the teacher move."""

import os
import signal
import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import yaml

import mocofast
from mocofast.cli import main
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.teacher import teacher_pass
from mocofast.engine.training.planning.budget import with_length
from mocofast.engine.training.planning.pace import _seconds_a_call
from mocofast.engine.training.step import TrainStep
from tests.data.writing import refusal
from tests.engine.teacher import teachers
from tests.support import MOCOFAST, assert_same_tensors, cli, newest, rows, run_ranks

SMALL = "--data.workers=0", "--train.batch_size=16", "--log.to=[]", "--train.precision=fp32"


class Clock:
    """A step at 32 px takes a second, and the teacher takes 0.2 s for an image."""

    now, slowdown = 1.0, 1.0


@pytest.fixture
def clock(monkeypatch):
    clock, step, start = Clock(), TrainStep.__call__, teacher_pass.TeacherPass._start

    def timed_step(self, batch):
        clock.now += clock.slowdown * (self.size / 32) ** 2
        step(self, batch)

    def timed_teacher(self, views, doubts):
        checksums, features = start(self, views, doubts)
        clock.now += 0 if features is None else 0.2 * len(views.ids)
        return checksums, features

    def read():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(TrainStep, "__call__", timed_step)
    monkeypatch.setattr(teacher_pass.TeacherPass, "_start", timed_teacher)
    monkeypatch.setattr(teacher_pass, "_MOST_IMAGES_AT_A_TIME", 4)
    monkeypatch.setattr(time, "perf_counter", read)
    return clock


def fast(images, out, *more):
    return ["pretrain", "--preset=fast-cpu", f"--data.path={images}", f"--out={out}", *SMALL, *more]


def distill(images, out, *more):
    return [*teachers.words(images, out, {"train.epochs": ""}), *more]


def timed(clock, words):
    start = clock.now
    return cli(*words), clock.now - start


@pytest.mark.slow
@pytest.mark.parametrize("command", [fast, distill])
def test_a_dry_run_gives_the_runs_settings_and_time_and_writes_nothing(
    images, tmp_path, clock, command
):
    words = command(images, tmp_path / "run", "--train.epochs=10")
    plan = cli(*words, "--dry_run")
    assert list(tmp_path.iterdir()) == []
    outcome, seconds = timed(clock, words)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert plan["config"] == stored and plan["total_steps"] == outcome["total_steps"] == 60
    assert plan["seconds"] == pytest.approx(seconds, rel=0.05) and plan["rank_counts"] == [1, 2]
    assert plan["teacher_seconds"] == pytest.approx(20 * (command is distill), rel=0.01)
    assert 0.1 < plan["peak_memory_gb"] < 50
    again = command(images, tmp_path / "other", "--dry_run")
    assert cli(*again)["teacher_seconds"] == 0  # The cache has every image by now.


@pytest.mark.slow
def test_a_dry_run_of_a_stopped_run_gives_the_time_that_is_left(images, tmp_path, clock, capsys):
    cli(*fast(images, tmp_path, "--train.epochs=10", "--train.stop_at_step=30"))
    plan = cli("pretrain", "--out", tmp_path, "--dry_run")
    assert main(["pretrain", "--out", str(tmp_path), "--dry_run"]) == 0
    assert "60 steps of 16 images, or 10 epochs, of which 30 are done" in capsys.readouterr().out
    _, seconds = timed(clock, ["pretrain", "--out", tmp_path])
    assert plan["seconds"] == pytest.approx(seconds, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("command", [fast, distill])
def test_a_budget_is_filled_with_a_whole_schedule(images, tmp_path, clock, command):
    words = command(images, tmp_path / "run", "--train.minutes=1", "--train.log_every=1")
    planned = cli(*words, "--dry_run")["total_steps"]
    outcome, seconds = timed(clock, words)
    assert 57 < seconds <= 60.5 and outcome["step"] == outcome["total_steps"] == planned
    metrics = rows(tmp_path / "run")
    assert [metrics[0]["image_size"], metrics[-1]["image_size"]] == [16, 32]
    assert metrics[-1]["lr"] < 0.01 * max(row["lr"] for row in metrics)


@pytest.mark.parametrize("seconds", [2, 5, 20])
def test_one_disturbed_step_does_not_change_the_pace(clock, seconds):
    loader, ranks = SimpleNamespace(settings=SimpleNamespace(workers=1)), Ranks(torch.device("cpu"))
    for disturbed in range(seconds + 2):

        def step(calls=count(), disturbed=disturbed):  # noqa: B008
            clock.now += 2 if next(calls) == disturbed else 1

        assert _seconds_a_call(step, loader, ranks, seconds) == pytest.approx(1, rel=0.01)


@pytest.mark.slow
def test_a_run_keeps_its_length_on_a_slower_machine_and_resumes_exactly(images, tmp_path, clock):
    whole = cli(*fast(images, tmp_path / "whole", "--train.minutes=0.5"))
    words = fast(images, tmp_path / "parts", "--train.minutes=0.5")
    cli(*words, "--train.stop_at_step=5")
    clock.slowdown = 2
    assert cli(*words)["step"] == whole["total_steps"]
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("whole", "parts")))
    longer = cli("pretrain", "--out", tmp_path / "parts", "--extend", "--train.epochs=12")
    assert longer["total_steps"] == 72 and rows(tmp_path / "parts")[-1]["image_size"] == 32
    copy = cli("pretrain", "--config", tmp_path / "whole/config.yaml", "--out", tmp_path / "copy")
    assert copy == whole


def test_a_stop_before_the_first_checkpoint_keeps_the_length_too(
    images, tmp_path, clock, monkeypatch
):
    words, store = (
        distill(images, tmp_path / "run", "--train.minutes=1"),
        teacher_pass.TeacherPass._store,
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            teacher_pass.TeacherPass,
            "_store",
            lambda *args: os.kill(os.getpid(), signal.SIGTERM) or store(*args),
        )
        assert main(words) == os.EX_TEMPFAIL
    epochs = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train"]["epochs"]
    clock.slowdown = 2
    assert cli(*words)["total_steps"] == round(6 * epochs)


def test_a_budget_that_cannot_be_met_is_refused_before_any_work(images, tmp_path, clock, capsys):
    error = refusal(capsys, *distill(images, tmp_path / "run", "--train.minutes=0.3"))
    assert "The teacher's pass takes 20 s" in error and not (tmp_path / "cache").exists()
    assert cli(*distill(images, tmp_path / "run", "--train.minutes=0.7"))["step"] > 0
    both = fast(images, tmp_path / "both", "--train.minutes=1", "--train.epochs=2")
    assert "not as both" in refusal(capsys, *both)


def test_adapt_trains_its_backbone_in_a_budget_below_one_epoch():
    config = with_length(mocofast.Config.preset("adapt").fitted(256_000), 0.2, 1000)
    assert (config.train.total_steps(1000), config.optim.head_only_epochs) == (200, 0.04)


def test_v2s_learning_rate_falls_in_a_budget_below_one_epoch():
    config = with_length(mocofast.Config.preset("v2").fitted(256_000), 0.5, 1000)
    assert learning_rate(config, 499, 1000) < 0.01 * learning_rate(config, 10, 1000)


def test_two_ranks_agree_on_one_length(images, tmp_path):
    words = fast(
        images, tmp_path, "--train.minutes=30", "--train.stop_at_step=2", "--train.growth=[]"
    )
    _, errors = run_ranks(2, *MOCOFAST[1:], *words)
    assert "fitted to 30 minutes" in errors and newest(tmp_path)["step"] == 2
