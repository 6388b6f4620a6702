import gc
import logging
import weakref

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import mocofast
from mocofast import Config, UsageError
from mocofast.engine.growth import SizeSchedule
from mocofast.engine.metrics import reporter
from mocofast.engine.metrics.throughput import Throughput, ThroughputMeter
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.training.step import TrainStep
from tests.support import cli, flags, rows, small_run, stored_steps, tiny

GROWTH = ((0.5, 0.25), (0.75, 0.7))


def test_each_size_gets_its_share_of_the_compute():
    schedule = SizeSchedule(GROWTH, 32, 21_000)
    assert [(p.size, len(p.steps)) for p in schedule.phases] == [
        (16, 10_000),
        (24, 8000),
        (32, 3000),
    ]
    assert [schedule.cost_until(step) for step in (10_000, 18_000, 21_000)] == [2500, 7000, 10_000]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.integers(1, 100), max_size=4, unique=True),
    st.lists(st.integers(1, 99), min_size=4, max_size=4, unique=True),
    st.integers(8, 600),
    st.integers(1, 5000),
)
def test_any_schedule_covers_the_run_once_and_ends_at_the_whole_size(sides, ends, size, steps):
    growth = tuple((a / 100, b / 100) for a, b in zip(sorted(sides), sorted(ends), strict=False))
    phases = SizeSchedule(growth, size, steps).phases
    assert [step for phase in phases for step in phase.steps] == list(range(steps))
    sizes = [phase.size for phase in phases]
    assert sizes == sorted(set(sizes)) and sizes[0] >= 8 and sizes[-1] == size
    config = Config().override({"train.growth": growth, "data.image_size": size})
    assert all(config.at_size(each).view_sizes == [each] for each in sizes[:-1])
    assert config.at_size(size).view_size == size


@pytest.mark.parametrize("schedule", ["cosine", "cosine_by_step"])
def test_the_rate_follows_the_compute(schedule):
    changes = {"train.growth": GROWTH, "train.epochs": 100, "optim.schedule": schedule}
    half_spent = 10_000 + round(2500 / 0.5625) + 1
    assert learning_rate(tiny(changes=changes), half_spent, 210) == pytest.approx(0.0005, rel=1e-3)


@pytest.mark.parametrize(
    "growth", [[0.5], [[0.5]], [[0, 0.5]], [[1.5, 0.5]], [[0.75, 0.2], [0.5, 0.6]], [["a", 1]], 0.5]
)
def test_a_growth_that_is_none_is_refused(growth):
    with pytest.raises(UsageError, match=r"train\.growth is"):
        Config().override({"train.growth": growth})


def test_a_run_logs_and_saves_at_each_change_and_frees_the_last_step(images, tmp_path, monkeypatch):
    steps, alive, build = [], [], TrainStep.__init__
    monkeypatch.setattr(
        TrainStep, "__init__", lambda s, *args: steps.append(weakref.ref(s)) or build(s, *args)
    )
    keys = small_run(images, tmp_path) | {"train.log_every": 100}
    gc.disable()
    try:
        mocofast.pretrain(
            Config.preset("fast").override(keys),
            lambda row: alive.append([step().size for step in steps if step()]),
        )
    finally:
        gc.enable()
    assert [(row["step"], row["image_size"]) for row in rows(tmp_path)] == [
        (2, 16),
        (5, 24),
        (6, 32),
    ]
    assert stored_steps(tmp_path) == [2, 5, 6] and alive == [[16], [24], [32]]
    stored = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert stored["train"]["growth"] == [[0.5, 0.25], [0.75, 0.7]]
    assert cli("pretrain", "--config", tmp_path / "config.yaml")["step"] == 6


def sizes(run):
    return [row["image_size"] for row in rows(run)]


@pytest.mark.parametrize("stop", [3, 6], ids=["halfway", "finished"])
def test_an_extended_run_keeps_the_size_of_its_views(images, tmp_path, stop):
    first = Config.preset("fast").override(small_run(images, tmp_path))
    mocofast.pretrain(first.override({"train.stop_at_step": stop}))
    (tmp_path / "first.yaml").write_bytes((tmp_path / "config.yaml").read_bytes())
    # This job ends before it has saved, and the next one does not repeat --extend.
    longer = "pretrain", "--config", tmp_path / "first.yaml", "--train.epochs=3"
    cli(*longer, "--extend", f"--train.stop_at_step={stop}")
    cli(*longer, "--train.stop_at_step=7")
    mocofast.pretrain(first.override({"train.epochs": 9, "train.stop_at_step": 8}), extend=True)
    cli("pretrain", "--out", tmp_path, "--train.stop_at_step=9")
    assert sizes(tmp_path) == [16, 16, 24, 24, 24, 32, 32, 32, 32]
    with pytest.raises(UsageError, match=r"growth_epochs: was 1, now 9"):
        mocofast.pretrain(Config().override({"out": tmp_path, "train.growth_epochs": 9}))


def test_a_run_that_was_extended_without_growth_epochs_continues_as_it_was(
    images, tmp_path, monkeypatch
):
    first = Config.preset("fast").override(small_run(images, tmp_path))
    with monkeypatch.context() as before:
        before.setattr("mocofast.engine.training.resume.with_growth_kept", lambda c, _: c)
        mocofast.pretrain(first)
        mocofast.pretrain(first.override({"train.epochs": 3, "train.stop_at_step": 7}), extend=True)
    cli("pretrain", "--out", tmp_path, "--train.stop_at_step=9")
    assert sizes(tmp_path)[5:] == [32, 16, 16, 24]


def test_the_largest_size_must_fit_before_the_first_step(images, tmp_path, monkeypatch):
    def run_out_of_memory(step, batch):
        assert batch.queries.shape[1] == 32
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainStep, "__call__", run_out_of_memory)
    with pytest.raises(mocofast.TrainingError, match="Out of memory"):
        mocofast.pretrain(Config.preset("fast").override(small_run(images, tmp_path)))


def test_the_time_left_and_the_mfu_know_the_size(images, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ThroughputMeter, "read", lambda _: Throughput(1 / 60, 0))
    monkeypatch.setattr(reporter, "duration", lambda seconds: f"{seconds:.0f} s")
    monkeypatch.setattr(reporter, "seconds_per_image_at_peak", lambda c, *_: c.view_size**2)
    monkeypatch.setattr(logging.getLogger("mocofast"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "mocofast"):
        mocofast.pretrain(Config.preset("fast").override(small_run(images, tmp_path)))
    # After the first minute: one step like it, three of 2.25 times its cost, and one of 4 times.
    assert "705 s left" in next(line for line in caplog.messages if line.startswith("step 1/"))
    mfus = [row["mfu"] / row["images_per_s"] for row in rows(tmp_path)]
    assert mfus == pytest.approx([size**2 for size in (16, 16, 24, 24, 24, 32)])


@pytest.mark.parametrize("preset", ["fast", "fast-moco"])
def test_a_vit_trains_at_other_sizes_and_is_stored_for_its_own(images, tmp_path, preset):
    keys = small_run(images, tmp_path) | {"model.arch": "timm/test_vit", "data.image_size": 64}
    mocofast.pretrain(Config.preset(preset).override(keys))
    backbone = mocofast.load_backbone(tmp_path)
    assert backbone.pos_embed.shape[1] == 1 + 4 * 4 and all(row["loss"] for row in rows(tmp_path))
    assert cli("export", tmp_path, "--format=timm", "--out", tmp_path / "timm")["image_size"] == 64


def test_a_model_of_one_size_only_is_refused_at_the_start(images, tmp_path):
    arch = "timm/swin_tiny_patch4_window7_224(depths=(1,1), num_heads=(1,1), embed_dim=8)"
    keys = small_run(images, tmp_path) | {"model.arch": arch, "data.image_size": 56}
    with pytest.raises(UsageError, match=r"train\.growth"):
        mocofast.pretrain(Config.preset("fast").override(keys))


@pytest.mark.slow
def test_the_profile_times_each_size(images, monkeypatch):
    keys = {"train.growth": "[[0.5,0.5]]", "data.memory_gb": 0, "train.epochs": 5}
    found = cli("profile", *flags(images, "", keys), "--rounds=1")
    stages = [each for each in found["stages"] if each["backend"] == found["backend"]]
    together = {s["image_size"]: s["ms"] for s in stages if s["stage"] == "together"}
    assert found["projected_hours"] == pytest.approx((24 * together[16] + 6 * together[32]) / 3.6e6)
