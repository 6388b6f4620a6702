"""Runs with the user's own augmentation: resumes, trust in its code, and the commands."""

import sys

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import v2

import mocofast
from mocofast import UsageError
from mocofast.cli import main
from tests.support import assert_same_tensors, cli, flags, losses, newest, rows, run_ranks, tiny

distort = v2.Compose([v2.RandomAffine(degrees=20, translate=(0.1, 0.1)), v2.RandomErasing()])
DISTORT = {"augment.transform": "import:tests.engine.test_own_transform:distort"}


def until(step, **keys):
    return {"train.stop_at_step": step} | {f"data.{key}": value for key, value in keys.items()}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The user's file `mine.py`, in the working folder."""
    (tmp_path / "mine.py").write_text("def drop_red(view):\n    view[0] = 0\n    return view\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "import:mine:drop_red"
    sys.modules.pop("mine", None)


def test_torchvisions_transforms_change_the_run_and_it_resumes_exactly(images, tmp_path):
    whole, parts, plain = (tmp_path / name for name in ("whole", "parts", "plain"))
    mocofast.pretrain(tiny(images, whole, until(4)), transform=distort)
    mocofast.pretrain(tiny(images, parts, until(2, workers=2)), transform=distort)
    with pytest.raises(UsageError, match=r"Compose, which came from Python.*transform=\.\.\."):
        mocofast.pretrain(tiny(images, parts, until(4)))
    with pytest.raises(UsageError, match="was python:Compose, now python:RandomErasing"):
        mocofast.pretrain(tiny(images, parts, until(4)), transform=v2.RandomErasing())
    mocofast.pretrain(tiny(images, parts, until(4, workers=1)), transform=distort)
    assert losses(parts) == losses(whole)
    assert_same_tensors(newest(parts)["tensors"], newest(whole)["tensors"])

    mocofast.pretrain(tiny(images, plain, until(1)))
    assert losses(plain)[0] != losses(whole)[0]
    assert rows(plain, "knn.jsonl")[0]["hits"] == rows(whole, "knn.jsonl")[0]["hits"]


def test_two_ranks_resume_exactly_and_agree_with_one(images, tmp_path):
    def on_two_ranks(name, step):
        run_ranks(2, "-m", "mocofast", "pretrain", *flags(images, tmp_path / name, DISTORT | step))

    on_two_ranks("whole", until(3))
    on_two_ranks("parts", until(1, workers=1))
    on_two_ranks("parts", until(3))
    assert_same_tensors(*(newest(tmp_path / name)["tensors"] for name in ("whole", "parts")))
    cli("pretrain", *flags(images, tmp_path / "one", DISTORT | until(1)))
    assert losses(tmp_path / "one")[0] == pytest.approx(losses(tmp_path / "whole")[0], abs=1e-4)


def test_only_a_typed_name_or_a_named_config_file_imports_it(
    images, val_images, module, tmp_path, capsys
):
    run = tmp_path / "run"
    cli("pretrain", *flags(images, run, until(1) | {"augment.transform": module}))
    del sys.modules["mine"]
    assert main(["pretrain", f"--out={run}"]) == 2
    assert f"repeat it: --augment.transform {module}" in capsys.readouterr().err
    cli("export", run, "--format=state_dict", "--out", tmp_path / "backbone.pt")
    cli("eval", "linear", run, "--train", images, "--val", val_images, "--epochs=1")
    cli("pretrain", *flags(images, tmp_path / "next", until(1) | {"model.init": run}))
    assert "mine" not in sys.modules
    assert cli("pretrain", "--config", run / "config.yaml", "--train.stop_at_step=2")["step"] == 2


def test_a_mistake_at_any_of_the_runs_sizes_is_named_before_a_file_is_written(images, tmp_path):
    config = tiny(images, tmp_path / "run", {"train.growth": [[0.5, 0.5]]})
    with pytest.raises(UsageError, match=r"python:Resize returns .*\[3, 32, 32\].*\[3, 16, 16\]"):
        mocofast.pretrain(config, transform=v2.Resize(32))
    with pytest.raises(UsageError, match="Give one of them"):
        mocofast.pretrain(config.override(DISTORT), transform=distort)
    with pytest.raises(UsageError, match="import:nowhere:f fails: ModuleNotFoundError"):
        mocofast.pretrain(config.override({"augment.transform": "import:nowhere:f"}))
    for wrong in (distort, "mine.drop_red"):
        with pytest.raises(UsageError, match="Give import:MODULE:FUNCTION"):
            config.override({"augment.transform": wrong})
    assert not (tmp_path / "run").exists()


def test_a_later_failure_stops_the_run_and_loses_no_step(images, tmp_path):
    def fails_late(view):
        if len(losses(tmp_path)) >= 2:
            raise ValueError("not this one")
        return view

    with pytest.raises(UsageError, match=r"python:fails_late fails .* ValueError: not this one"):
        mocofast.pretrain(tiny(images, tmp_path, until(20)), transform=fails_late)
    assert newest(tmp_path)["step"] == len(losses(tmp_path)) >= 2


def test_the_preview_shows_it_on_the_views_and_not_on_the_image(images, module, tmp_path):
    options = f"--data.path={images}", "--data.image_size=32", f"--augment.transform={module}"
    cli("data", "preview", *options, "--out", tmp_path / "sheet.png")
    first_row = np.asarray(Image.open(tmp_path / "sheet.png"))[20:148]
    image, *views = (first_row[:, left : left + 128] for left in (20, 152, 284))
    assert image[..., 0].any() and np.any(views, axis=(0, 1, 2)).tolist() == [False, True, True]
