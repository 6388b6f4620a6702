"""The user's own backbone and dataset. Also a script for two ranks."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mocofast
from mocofast import UsageError
from mocofast.cli import main
from mocofast.data.backends.choice import choose_loader
from mocofast.data.backends.nvjpeg import NvjpegBackend
from mocofast.data.config import DataConfig
from mocofast.data.dataset import DatasetSource
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.engine.distributed.ranks import join_ranks
from tests.support import (
    V3,
    assert_same_tensors,
    assert_same_training,
    cli,
    flags,
    losses,
    newest,
    rows,
    run_ranks,
    three_comparable_steps,
    tiny,
)

STOP = {"train.stop_at_step": 3}
AS_ITEMS = {
    "Pillow": {},
    "array": {"transform": np.array},
    "tensor": {"transform": v2.PILToTensor()},
    "float tensor": {"transform": v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, True)])},
    "bytes": {"loader": lambda path: Path(path).read_bytes()},
    "a tensor of bytes": {"loader": lambda path: torch.from_numpy(np.fromfile(path, np.uint8))},
}


def own_config(images, out, changes=None):
    """With no `model.arch`."""
    named = tiny(images, out, STOP | (changes or {})).named
    return mocofast.Config().override({k: v for k, v in named.items() if k != "model.arch"})


def users_resnet():
    model = torchvision.models.get_model("resnet18")
    model.fc = nn.Identity()
    return model


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 6, 5, 3),
        nn.BatchNorm2d(6),
        nn.Dropout(0.2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
    )


@pytest.mark.parametrize("kind", AS_ITEMS)
def test_a_dataset_gives_the_folders_losses_and_accuracy(images, trained, tmp_path, kind):
    dataset = ImageFolder(images, **AS_ITEMS[kind])
    mocofast.pretrain(
        tiny("", tmp_path, {"train.stop_at_step": 4, "data.workers": 1}), dataset=dataset
    )
    assert losses(tmp_path) == losses(trained)
    assert [row["hits"] for row in rows(tmp_path, "knn.jsonl")] == [
        row["hits"] for row in rows(trained, "knn.jsonl")
    ]


def test_encoded_bytes_go_to_the_batch_decoder_and_labels_are_read_where_there_are_no_targets(
    images,
):
    files = sorted(Path(images).rglob("*.jpg"))
    items = [
        {"image": file.read_bytes(), "label": torch.tensor(n % 3)} for n, file in enumerate(files)
    ]
    source = DatasetSource(items, DataConfig(), most_labels=30)
    backend = NvjpegBackend(source, choose_loader(DataConfig(), torch.device("cpu")))
    assert backend.prepare(centre_crop_plan(range(4), 1, 8)).payload.is_jpeg.all()
    (known,) = np.nonzero(source.labels[:] >= 0)
    assert len(known) == 30 and np.array_equal(source.labels[known], known % 3)


def test_evaluation_takes_datasets(images, val_images, trained):
    datasets = [list(ImageFolder(path)) for path in (images, val_images)]
    wanted = mocofast.evaluate(trained, images, val_images, workers=0)
    assert mocofast.evaluate(trained, *datasets, workers=0)["top1"] == wanted["top1"]


def test_a_resume_notices_another_dataset_or_none(images, tmp_path, capsys):
    items = list(ImageFolder(images))
    mocofast.pretrain(tiny("", tmp_path, STOP), dataset=items)
    for other in (items[:-1], items[::-1]):
        with pytest.raises(UsageError, match="another dataset"):
            mocofast.pretrain(tiny("", tmp_path), dataset=other)
    assert main(["pretrain", f"--out={tmp_path}"]) == 2 and "dataset=" in capsys.readouterr().err


def test_a_run_that_ended_before_its_first_checkpoint_starts_again(images, tmp_path):
    def fail(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mocofast.pretrain(tiny("", tmp_path, STOP), fail, dataset=ImageFolder(images))
    assert mocofast.pretrain(tiny("", tmp_path, STOP), dataset=ImageFolder(images)).step == 3


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: ImageFolder(path, v2.RandomCrop(20)), "random transforms"),
        (lambda path: ImageFolder(path, lambda image: 1 / 0), "ZeroDivisionError"),
        (
            lambda path: ImageFolder(path, lambda image: v2.PILToTensor()(image) / 50 - 2),
            "value_range",
        ),
        (lambda path: ["a.jpg"] * 20, "gives a str"),
        (lambda path: iter(()), "needs a length"),
    ],
)
def test_a_dataset_that_cannot_work_says_why(images, tmp_path, make, cause):
    with pytest.raises(UsageError, match=cause):
        mocofast.pretrain(tiny("", tmp_path), dataset=make(images))


class OneOpenFile:
    """It opens its file on first use, and so is right only if each process does that itself."""

    file = None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.file = self.file or os.getpid()
        assert self.file == os.getpid()
        Image.effect_mandelbrot((30, 30), (-2, -1, index / 16, 1), 30).save(
            data := io.BytesIO(), "PNG"
        )
        return data.getvalue()


def test_a_file_that_a_dataset_opens_late_is_each_workers_own(tmp_path):
    mocofast.pretrain(tiny("", tmp_path, STOP | {"data.workers": 1}), dataset=OneOpenFile())
    assert rows(tmp_path, "unusable.jsonl") == [] and len(losses(tmp_path)) == 3


def test_a_users_copy_of_resnet18_trains_as_ours(images, tmp_path):
    """Under v3, which has no queue to draw. Both take their heads from one file."""
    three_steps = V3 | three_comparable_steps(images, tmp_path / "calm", V3)
    mocofast.pretrain(tiny(images, tmp_path / "ours", three_steps))
    mocofast.pretrain(tiny(images, tmp_path / "start", three_steps | {"train.stop_at_step": 0}))
    mocofast.pretrain(own_config(images, tmp_path / "own", three_steps), backbone=users_resnet())
    assert_same_training(tmp_path / "own", tmp_path / "ours", tmp_path / "start")


def test_a_module_starts_from_its_weights_and_is_filled_only_by_load_backbone(images, tmp_path):
    module = small_network()
    before = {name: t.clone() for name, t in module.state_dict().items()}
    mocofast.pretrain(
        own_config(images, tmp_path / "0", {"train.stop_at_step": 0}), backbone=module
    )
    mocofast.pretrain(own_config(images, tmp_path / "3"), backbone=module)
    assert_same_tensors(module.state_dict(), before)
    fresh = small_network()
    assert mocofast.load_backbone(tmp_path / "0", backbone=fresh) is fresh and not fresh.training
    assert_same_tensors(fresh.state_dict(), before)
    assert not mocofast.load_backbone(tmp_path / "3", backbone=fresh)[0].weight.equal(
        before["0.weight"]
    )
    with pytest.raises(UsageError, match="backbone="):
        mocofast.load_backbone(tmp_path / "3")
    with pytest.raises(UsageError, match="do not fit"):
        mocofast.load_backbone(tmp_path / "3", backbone=nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Conv2d(3, 4, 3), r"\[N, features\]"),
        (nn.Conv2d(5, 4, 3), "data.channels"),
        (nn.Sequential(small_network(), nn.RReLU()), "random numbers"),
        (small_network, "nn.Module"),
    ],
)
def test_a_module_passes_the_same_admission(images, tmp_path, module, cause):
    with pytest.raises(UsageError, match=cause):
        mocofast.pretrain(own_config(images, tmp_path), backbone=module)


def test_an_import_runs_only_where_the_user_names_it(
    images, val_images, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab_net.py").write_text("from tests.engine.test_own import small_network as build")
    arch, run = "import:lab_net:build", tmp_path / "run"
    cli("pretrain", *flags(images, run, {"model.arch": arch, "train.stop_at_step": 1}))
    knn = ["eval", "knn", run, "--train", images, "--val", val_images, "--workers=0"]
    export = ["export", run, "--format=state_dict", "--out=w.safetensors"]
    others = [
        ["pretrain", "--out", run],
        ["pretrain", "--model.init", run, "--data.path", images, "--out=new"],
    ]
    del sys.modules["lab_net"]
    for command in (knn, export, *others):
        assert main([*map(str, command)]) == 2 and f"--arch {arch}" in capsys.readouterr().err
    with pytest.raises(UsageError, match="repeat it"):
        mocofast.load_backbone(run)
    assert "lab_net" not in sys.modules

    assert (
        cli("pretrain", "--out", run, "--model.arch", arch, "--train.stop_at_step=2")["step"] == 2
    )
    assert cli(*knn, "--arch", arch)["images"] == 37 and cli(*export, "--arch", arch)
    exported = mocofast.load_backbone("w.safetensors", backbone=small_network())
    assert_same_tensors(exported.state_dict(), mocofast.load_backbone(run, arch).state_dict())


def train_in_parts_and_whole(images, folder):
    for out, stop in ("whole", 4), ("parts", 2), ("parts", 4):
        torch.manual_seed(0)
        config = own_config("", folder / out, {"train.stop_at_step": stop})
        mocofast.pretrain(config, backbone=small_network(), dataset=ImageFolder(images))


def test_both_resume_exactly_on_one_and_on_two_ranks(images, tmp_path):
    train_in_parts_and_whole(images, tmp_path / "1")
    run_ranks(2, "-m", "tests.engine.test_own", images, tmp_path / "2")
    for ranks in "12":
        assert_same_tensors(
            *(newest(tmp_path / ranks / out)["tensors"] for out in ("whole", "parts"))
        )
    assert losses(tmp_path / "2/parts") == pytest.approx(losses(tmp_path / "1/whole"), rel=1e-4)


if __name__ == "__main__":
    with join_ranks():
        train_in_parts_and_whole(sys.argv[1], Path(sys.argv[2]))
