import hashlib
import os
import shutil
import sys

import pytest
import torch
import yaml

import mocofast
from mocofast import UsageError
from mocofast.data.sampling.sampler import Sampler
from mocofast.engine.checkpoint.files import CheckpointWriter, read_checkpoint
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.distributed.shuffle import key_permutation
from mocofast.kernels.color_reference import SOLARIZE
from tests.support import (
    CHECKOUT,
    assert_same_tensors,
    cli,
    finish,
    losses,
    newest,
    rows,
    start,
    tiny,
    two_views,
)

LAST, BEFORE_LAST = "checkpoints/step-000000004.pt", "checkpoints/step-000000002.pt"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def train(images, out, steps, changes=None):
    return mocofast.pretrain(tiny(images, out, {"train.stop_at_step": steps, **(changes or {})}))


@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "bf16", "data.image_size": 17},
        {"train.precision": "fp16", "data.image_size": 17, "train.batch_size": 8},
        {"moco.mechanism": "end_to_end", "data.order": "shards"},
        {"moco.mechanism": "memory_bank", "data.workers": 1},
    ],
    ids=str,
)
def test_a_stop_inside_a_log_window_changes_nothing(images, tmp_path, changes):
    changes = {"train.batch_size": 40, "train.log_every": 3, **changes}
    train(images, tmp_path / "whole", 3, changes)
    for steps in (1, 3):
        train(images, tmp_path / "parts", steps, changes)
    assert_same_tensors(
        newest(tmp_path / "whole")["tensors"], newest(tmp_path / "parts")["tensors"]
    )
    assert losses(tmp_path / "parts")[1:] == losses(tmp_path / "whole")


@pytest.mark.parametrize("damage", ["truncated", "one bit"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(
    images, trained, run, damage, capsys
):
    content = bytearray((run / LAST).read_bytes())
    content[len(content) // 2] ^= 1
    (run / LAST).write_bytes(content[: 1000 if damage == "truncated" else None])
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    train(images, run, 4)
    assert "step-000000004.pt is damaged" in capsys.readouterr().err
    assert losses(run) == losses(trained)
    assert_same_tensors(newest(run)["tensors"], newest(trained)["tensors"])


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(images, run):
    for name in (LAST, BEFORE_LAST):
        (run / name).write_bytes(b"")
    with pytest.raises(UsageError, match="Every checkpoint"):
        train(images, run, 5)
    assert len(rows(run)) == 4


def test_a_changed_recipe_is_refused_with_the_difference(images, run):
    saved = (run / "config.yaml").read_text()
    with pytest.raises(UsageError, match=r"moco\.temperature: was 0\.2, now 0\.1"):
        train(images, run, 5, {"moco.temperature": 0.1})
    assert (run / "config.yaml").read_text() == saved


def test_settings_outside_the_mathematics_may_change(images, trained, run):
    (run / LAST).unlink()
    train(images, run, 4, {"optim.impl": "fused", "data.backend": "memory", "data.workers": 1})
    assert losses(run) == pytest.approx(losses(trained), abs=1e-4)


def test_a_dataset_may_move_and_then_gain_or_lose_files(images, val_images, run, tmp_path):
    with pytest.raises(UsageError, match=r"(?s)another dataset.*100 images.*37 images"):
        train(val_images, run, 5)
    moved = shutil.copytree(images, tmp_path / "moved")
    train(moved, run, 5)
    shutil.copy(moved / "rows/00000.jpg", moved / "checks/000-new.jpg")
    (moved / "rows/00000.jpg").unlink()
    for steps in (12, 18):
        train(moved, run, steps)
    assert newest(run)["dataset"]["samples"] == 100
    assert [row["path"] for row in rows(run, "unusable.jsonl")] == [str(moved / "rows/00000.jpg")]

    for path in moved.rglob("*.jpg"):
        path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(UsageError, match="other content"):
        train(moved, run, 19)


@pytest.mark.usefixtures("real_resnet")
def test_bare_weights_start_a_run_but_do_not_resume_one(images, trained, tmp_path):
    weights = tmp_path / "old/checkpoints/moco.pth.tar"
    cli("export", trained, "--format=moco", "--out", weights)
    released = {n: t for n, t in torch.load(weights)["state_dict"].items() if "encoder_q" in n}
    torch.save({"state_dict": released}, weights, _use_new_zipfile_serialization=False)
    with pytest.raises(UsageError, match=r"--model\.init"):
        train(images, tmp_path / "old", 1)
    with pytest.raises(UsageError, match="is a resnet18, not a resnet34"):
        train(images, tmp_path / "new", 0, {"model.init": weights, "model.arch": "resnet34"})

    train(images, tmp_path / "new", 0, {"model.init": weights})
    source, started = newest(trained)["tensors"], newest(tmp_path / "new")["tensors"]
    for name in (name for name in source if name.startswith("query.")):
        assert torch.equal(started[name], source[name])
        assert torch.equal(started[name.replace("query", "key")], source[name])
    assert not started["velocity.head.0.weight"].any()


def test_a_folder_with_the_users_own_config_is_left_alone(images, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match="would overwrite"):
        train(images, tmp_path, 1)
    assert os.listdir(tmp_path) == ["config.yaml"]


def test_loading_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"format_version": 1, "step": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(UsageError, match="none is ever run"):
        mocofast.load_backbone(tmp_path / "bad.pt")
    assert not (tmp_path / "executed").exists()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    return RunFolder(tmp_path)


def test_the_newest_and_the_milestones_are_kept(folder):
    writer = CheckpointWriter(folder, keep=2)
    for step in range(1, 6):
        writer.save({"step": step}, milestone=step == 2)
    writer.close()
    kept = ["step-000000002-milestone.pt", "step-000000004.pt", "step-000000005.pt"]
    assert sorted(os.listdir(folder.checkpoints)) == kept


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(folder):
    writer = CheckpointWriter(folder, keep=1)
    writer.save({"step": 1}, milestone=False)
    (folder.checkpoints / f".step-000000002.pt.{os.getpid()}.partial").symlink_to("/dev/full")
    writer.save({"step": 2}, milestone=False)
    assert "No space left on device" in str(writer.failure(wait=True))
    assert [read_checkpoint(path)["step"] for path in folder.checkpoints.iterdir()] == [1]


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format_version": 2}, tmp_path / "new.pt")
    with pytest.raises(UsageError, match="newer mocofast"):
        mocofast.load_backbone(tmp_path / "new.pt")


@pytest.mark.usefixtures("real_resnet")
def test_format_version_1_is_pinned(trained):
    """If this fails, stored runs no longer open: write a migration, and raise the version."""
    checkpoint = newest(trained)
    assert checkpoint["format_version"] == 1
    assert set(checkpoint) == {"format_version", "step", "config", "dataset", "history", "tensors"}
    assert set(checkpoint["dataset"]) == {"samples", "source", "names_digest", "probes"}
    # This tensor is optional: tests/release continues runs that were stored without it.
    assert checkpoint["tensors"].pop("named_meters").shape == (16,)
    layout = sorted(f"{n} {list(t.shape)} {t.dtype}" for n, t in checkpoint["tensors"].items())
    assert hashlib.sha256("\n".join(layout).encode()).hexdigest()[:16] == "d777fe51bf6f61e6"

    stored = yaml.safe_load((CHECKOUT / "tests/engine/checkpoint/config_v1.yaml").read_text())
    assert mocofast.Config().override(stored) == mocofast.Config()


def test_the_random_streams_of_version_1_are_pinned():
    """A resume recomputes them, so they are a part of the format."""
    digest = hashlib.sha256(key_permutation(64, 3, 70).tobytes())
    for order in ("random", "shards"):
        augment = mocofast.Config().augment
        plan = Sampler(
            count=10**6, batch_size=64, groups=two_views(augment), seed=3, order=order
        ).plan(20_000)
        assert plan.turns is None and not plan.programs[..., SOLARIZE:].any()
        for values in (plan.ids, plan.crops.draws, plan.programs[..., :SOLARIZE]):
            digest.update(values.tobytes())
    assert digest.hexdigest()[:16] == "7ebb5f9950620d97"


@pytest.mark.parametrize("mechanism", ["end_to_end", "memory_bank"])
def test_weights_start_a_run_that_has_no_key_encoder(images, trained, tmp_path, mechanism):
    train(images, tmp_path, 0, {"model.init": trained, "moco.mechanism": mechanism})
    name = "query.backbone.conv1.weight"
    assert torch.equal(newest(tmp_path)["tensors"][name], newest(trained)["tensors"][name])


@pytest.mark.slow
@pytest.mark.usefixtures("real_resnet")
def test_load_backbone_leaves_the_callers_process_alone(trained):
    code = f"""
import sys, torch, PIL.Image, mocofast
guard, generator = PIL.Image.MAX_IMAGE_PIXELS, torch.get_rng_state()
mocofast.load_backbone({str(trained)!r})
assert PIL.Image.MAX_IMAGE_PIXELS == guard and torch.equal(torch.get_rng_state(), generator)
print(*sys.modules)
"""
    assert "tensorboard" not in finish(start(sys.executable, "-c", code))[0].split()
