"""A backbone must give the same features in each pass, and the same as when it was trained."""

import random
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mocofast
from mocofast import UsageError
from mocofast.cli import main
from tests.engine.test_own import own_config
from tests.support import flags, newest


def network(activation=nn.ReLU, stride=2, padding_mode="zeros", pool=nn.AdaptiveAvgPool2d):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride, 1, padding_mode=padding_mode),
        nn.BatchNorm2d(8),
        activation(),
        nn.Dropout(0.1),
        nn.Conv2d(8, 64, 3),
        pool(1),
        nn.Flatten(),
        nn.Linear(64, 64),
    )


OTHERS = {
    "activation": {"activation": nn.GELU},
    "stride": {"stride": 1},
    "padding": {"padding_mode": "reflect"},
    "pool": {"pool": nn.AdaptiveMaxPool2d},
    "a stride that fails": {"stride": 16},
}


@pytest.fixture(scope="module")
def original(images, tmp_path_factory):
    torch.manual_seed(0)
    run = tmp_path_factory.mktemp("own")
    mocofast.pretrain(own_config(images, run), backbone=network())
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("change", OTHERS)
def test_another_module_with_the_same_tensors_is_refused(change, images, run, tmp_path):
    other, later = network(**OTHERS[change]), {"train.stop_at_step": 4}
    new_run = own_config(images, tmp_path / "new", {"model.init": run})
    uses = [
        lambda: mocofast.load_backbone(run, backbone=other),
        lambda: mocofast.load_backbone(f"{run}:key", backbone=other),
        lambda: mocofast.evaluate(run, images, images, backbone=other, workers=0),
        lambda: mocofast.pretrain(new_run, backbone=other),
        lambda: mocofast.pretrain(own_config(images, run, later), backbone=other),
    ]
    for use in uses:
        with pytest.raises(UsageError, match=r"is not the module that|fails on images"):
            use()
    assert newest(run)["step"] == 3


def test_an_import_whose_code_has_changed_is_refused(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "edited_net.py").write_text(f"from {__name__} import network as build")
    arch = "import:edited_net:build"
    job = "pretrain", *flags(images, "run", {"model.arch": arch})
    assert main([*job, "--train.stop_at_step=1"]) == 0
    monkeypatch.setattr(sys.modules["edited_net"], "build", lambda: network(nn.SiLU))
    export = "export", "run", f"--arch={arch}", "--format=state_dict", "--out=w.pt"
    for command in (*job, "--train.stop_at_step=2"), export:
        assert main([*command]) == 2 and "is not the module that" in capsys.readouterr().err


def test_the_stored_output_is_as_the_manual_describes_it(run):
    values = [(n * n % 1009) / 252 - 2 for n in range(2 * 3 * 32 * 32)]
    backbone = mocofast.load_backbone(run, backbone=network()).double()
    wanted = backbone(torch.tensor(values).double().view(2, 3, 32, 32))
    torch.testing.assert_close(newest(run)["backbone_output"], wanted.float())


def test_the_same_module_is_accepted_under_any_precision_and_memory_format(run):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            module = network().to(memory_format=torch.channels_last).bfloat16()
            assert mocofast.load_backbone(run, backbone=module) is module
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_checkpoint_without_the_output_opens_and_the_next_one_has_it(images, run):
    content = newest(run)
    del content["backbone_output"]
    torch.save(content, max(run.glob("checkpoints/step-*.pt")))
    mocofast.load_backbone(run, backbone=network())
    mocofast.pretrain(own_config(images, run, {"train.stop_at_step": 4}), backbone=network())
    assert newest(run)["backbone_output"].shape == (2, 64)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)  # It is in training mode by default.


class DrawsInPython(nn.Module):
    def forward(self, x):
        return x * random.uniform(1, 100)


def dropping():
    return network(AlwaysDrops)


def drawing():
    return network(DrawsInPython)


@pytest.mark.parametrize("build", [dropping, drawing])
def test_every_command_refuses_a_backbone_whose_passes_differ(build, images, tmp_path, capsys):
    random.seed(0)
    torch.save(build().state_dict(), file := tmp_path / "w.pt")
    arch = f"import:{__name__}:{build.__name__}"
    for command in [
        ["embed", file, "--data", images, "--out", tmp_path / "f.npz"],
        ["similar", file, "--data", images, "--out", tmp_path / "s.png"],
        ["eval", "knn", file, "--train", images, "--val", images],
        ["eval", "linear", file, "--train", images, "--val", images],
        ["export", file, "--format=state_dict", "--out", tmp_path / "out.pt"],
    ]:
        assert main([*map(str, command), f"--arch={arch}", "--image_size=32"]) == 2
        assert "other features for the same image" in capsys.readouterr().err
    with pytest.raises(UsageError, match="other features for the same image"):
        mocofast.load_backbone(file, backbone=build())
    with pytest.raises(UsageError, match="no resume would be exact"):
        mocofast.pretrain(own_config(images, tmp_path / "run"), backbone=build())


def test_a_module_for_one_size_still_takes_a_file_that_states_none(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4))
    torch.save(module.state_dict(), tmp_path / "w.pt")
    assert mocofast.load_backbone(tmp_path / "w.pt", backbone=module) is module
