import json
import os
import pty
import shutil
import subprocess

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mocofast
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.tools.synthetic import write_patterns
from mocofast.engine.methods.moco import Moco
from mocofast.engine.training.step import TrainStep
from tests.support import (
    MOCOFAST,
    assert_same_tensors,
    cli,
    environment,
    finish,
    flags,
    losses,
    newest,
    rows,
    start,
    start_warm,
    tiny,
)


@pytest.mark.slow
def test_the_job_gives_the_same_losses_through_the_interpreted_kernels(
    images, tmp_path, three_steps
):
    backend = "cpu" if why_unavailable("dali", torch.device("cpu")) else "dali"
    for kernels in ("triton", "torch"):
        changes = {"data.image_size": 64, "data.backend": backend, "train.kernels": kernels}
        command = flags(images, tmp_path / kernels, three_steps | changes)
        output, errors = finish(start_warm(*MOCOFAST, "pretrain", *command, "--json"))
        assert json.loads(output)["step"] == 3
        assert ("Triton's interpreter" in errors) == (kernels == "triton")
        assert f"loader       {backend}" in errors and "step 3/1200" in errors
    assert losses(tmp_path / "triton") == pytest.approx(losses(tmp_path / "torch"), abs=1e-3)


@pytest.mark.slow
def test_asking_for_triton_on_a_cpu_turns_its_interpreter_on(images, tmp_path):
    changes = {"train.kernels": "triton", "train.stop_at_step": 0}
    _, errors = finish(start(*MOCOFAST, "pretrain", *flags(images, tmp_path, changes)))
    assert "Triton's interpreter" in errors


def test_100_images_batch_32_and_4_epochs_are_12_steps(images, tmp_path):
    config = tiny(
        images, tmp_path, {"train.batch_size": 32, "train.epochs": 4, "train.log_every": 5}
    )
    assert mocofast.pretrain(config).step == 12
    logged = rows(tmp_path)
    assert [(row["step"], row["epoch"]) for row in logged] == [(5, 2), (10, 4), (12, 4)]
    assert all(row["images_per_s"] > 0 and 0 <= row["data_wait"] <= 1 for row in logged)
    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in curve] == pytest.approx(losses(tmp_path))

    again = cli("pretrain", "--config", tmp_path / "config.yaml")
    assert again.items() >= {"step": 12, "total_steps": 12, "interrupted": False}.items()
    assert rows(tmp_path) == logged and (tmp_path / "finished").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(images, tmp_path):
    controller, terminal = pty.openpty()
    command = [*MOCOFAST, "pretrain", *flags(images, tmp_path, {"train.stop_at_step": 2})]
    shown = b""
    with subprocess.Popen(
        command, env=environment(TERM="xterm", COLUMNS="120"), stderr=terminal
    ) as job:
        os.close(terminal)
        with pytest.raises(OSError):  # How a terminal ends.
            while True:
                shown += os.read(controller, 4096)
    assert job.returncode == 0
    assert all(part in shown.decode() for part in ("━", "2/1200", "im/s", "wait"))


def test_a_folder_and_its_packed_copy_give_the_same_losses(images, trained, tmp_path):
    cli("data", "pack", images, "--out", tmp_path / "shards", "--shard_size=30")
    mocofast.pretrain(tiny(tmp_path / "shards", tmp_path / "run", {"train.stop_at_step": 4}))
    assert losses(tmp_path / "run") == losses(trained)


def test_the_knn_monitor_changes_no_training(images, val_images, tmp_path):
    flat = tmp_path / "unlabelled"
    flat.mkdir()
    for path in sorted(images.rglob("*.jpg"))[::3]:
        (flat / path.name).symlink_to(path)
    plain = {"train.epochs": 2, "train.log_every": 3}
    monitor = {"monitor.train": images, "monitor.val": val_images}
    mocofast.pretrain(tiny(flat, tmp_path / "a", plain))
    mocofast.pretrain(tiny(flat, tmp_path / "b", plain | monitor))
    assert_same_tensors(newest(tmp_path / "a")["tensors"], newest(tmp_path / "b")["tensors"])
    assert losses(tmp_path / "b")[2:] == losses(tmp_path / "a")
    curve = {row["step"]: row["knn_top1"] for row in rows(tmp_path / "b") if "knn_top1" in row}
    final = cli(
        "eval", "knn", tmp_path / "b", "--train", images, "--val", val_images, "--batch_size=16"
    )
    assert list(curve) == [0, 2, 4] and curve[4] == final["top1"]


def test_constant_images_are_a_collapse(tmp_path, capsys, monkeypatch):
    """The check before the first step would refuse them."""
    monkeypatch.setattr("mocofast.engine.training.resume.check_dataset", lambda *_: None)
    (tmp_path / "black").mkdir()
    for number in range(48):
        Image.new("RGB", (8, 8)).save(tmp_path / f"black/{number}.png")
    with pytest.raises(mocofast.TrainingError, match=r"collapsed by step 10.*data preview"):
        mocofast.pretrain(tiny(tmp_path / "black", tmp_path / "run"))
    assert "Possible collapse" in rows(tmp_path / "run", "warnings.jsonl")[0]["message"]
    assert "3.71 at chance" in capsys.readouterr().err


def test_repeated_non_finite_steps_stop_the_run_and_reach_no_checkpoint(
    images, tmp_path, monkeypatch
):
    def poisoned(self, step, healthy=Moco.losses):
        return {"loss": healthy(self, step)["info_nce"] * (torch.nan if step.number >= 1 else 1)}

    monkeypatch.setattr(Moco, "losses", poisoned)
    config = tiny(images, tmp_path, {"train.max_bad_steps": 3, "train.checkpoint_every": 3})
    with pytest.raises(mocofast.TrainingError, match="last 3 steps, up to step 4"):
        mocofast.pretrain(config)
    assert losses(tmp_path)[1:] == [None] * 3
    assert "skipped" in rows(tmp_path, "warnings.jsonl")[0]["message"]
    assert all(tensor.isfinite().all() for tensor in newest(tmp_path)["tensors"].values())


def test_too_many_unusable_files_stop_the_run(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for path in (data / "dots").iterdir():
        path.write_bytes(b"")
    with pytest.raises(mocofast.UsageError, match=r"data\.max_unusable.*an empty file"):
        mocofast.pretrain(tiny(data, tmp_path / "run"))
    assert len(rows(tmp_path / "run", "unusable.jsonl")) >= 10


def test_out_of_memory_says_what_to_lower(images, tmp_path, monkeypatch):
    def exhausted(self, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainStep, "__call__", exhausted)
    with pytest.raises(mocofast.TrainingError, match=r"16 images at a time.*train\.micro_batch"):
        mocofast.pretrain(tiny(images, tmp_path))


@pytest.mark.slow
def test_training_learns_what_it_was_never_told(tmp_path):
    """On the demo's patterns, with no labels, kNN accuracy rises well above the untrained one."""
    train = write_patterns(tmp_path / "train", 768, (32, 32), seed=0)
    val = write_patterns(tmp_path / "val", 300, (32, 32), seed=1)
    # The paper's rates would spend so few steps on leaving the random queue behind.
    gentle = {
        "augment": {"min_area": 0.5},
        "model": {"head": "linear"},
        "moco": {"queue_size": 128, "momentum": 0.9, "temperature": 0.2, "bn_group_size": 32},
        "optim": {"lr": 0.005, "base_batch_size": 64, "warmup_epochs": 1},
        "train": {"batch_size": 64, "epochs": 8, "log_every": 24},
    }
    config = mocofast.Config.preset("cifar10-cpu").override(gentle)
    config = config.override({"data.path": train, "data.workers": 0, "train.precision": "fp32"})
    # So few steps need every hint that colour says nothing.
    easier = {"augment": {"grey_p": 1, "jitter_p": 1, "min_area": 0.8}, "moco.queue_size": 64}
    config = config.override(easier)

    def accuracy_after(steps):
        mocofast.pretrain(config.override({"out": tmp_path / "run", "train.stop_at_step": steps}))
        return cli("eval", "knn", tmp_path / "run", "--train", train, "--val", val)["top1"]

    untrained = accuracy_after(0)
    assert accuracy_after(None) > untrained + 20
