import os
import pickle
import shutil
import subprocess
import zipfile
from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import mocofast
from examples import detector
from mocofast.base.marks import marked_as
from mocofast.cli import main
from mocofast.engine.checkpoint import files as checkpoint_files
from mocofast.engine.export import detectron2 as export_detectron2
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.weights.loading import load_pretrained
from tests.support import CHECKOUT, cli, newest, tiny

IMAGES = torch.randn(2, 3, 96, 64, generator=torch.Generator().manual_seed(1))


def untrained(path, changes):
    """A checkpoint with weights only, and with BN layers that all differ."""
    config = tiny(changes=changes)
    torch.manual_seed(0)
    state = Encoder(config).state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1 and name.startswith("backbone."):
            tensor.uniform_(*((0.5, 1) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    tensors = {f"query.{name}": tensor for name, tensor in state.items() if tensor.ndim}
    content = {"step": 0, "config": asdict(config), "dataset": {"samples": 16}, "tensors": tensors}
    torch.save({"format_version": 1, **content}, path)
    return path


@pytest.fixture(params=["resnet18", "resnet50"])
def model(request, trained, tmp_path):
    changes = {"model.arch": "resnet50", "model.head": "linear"}
    return request.param, trained if request.param == "resnet18" else untrained(
        tmp_path / "c.pt", changes
    )


def assert_same_features(features, checkpoint):
    torch.testing.assert_close(
        features, mocofast.load_backbone(checkpoint)(IMAGES), atol=1e-4, rtol=0
    )


@pytest.mark.usefixtures("real_resnet")
def test_torchvision_loads_it_strictly(model, tmp_path):
    arch, checkpoint = model
    cli("export", checkpoint, "--format=torchvision", "--out", tmp_path / "w.pt")
    resnet = torchvision.models.get_model(arch)
    resnet.fc = nn.Identity()
    resnet.load_state_dict(torch.load(tmp_path / "w.pt"), strict=True)
    assert_same_features(resnet.eval()(IMAGES), checkpoint)


@pytest.mark.usefixtures("real_resnet")
def test_timm_opens_the_folder(model, tmp_path):
    cli("export", model[1], "--format=timm", "--out", tmp_path / "timm")
    resnet = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    assert_same_features(resnet.eval()(IMAGES), model[1])
    assert timm.data.resolve_model_data_config(resnet)["input_size"] == (3, 32, 32)


@pytest.mark.usefixtures("real_resnet")
def test_the_authors_layout_round_trips(model, tmp_path):
    arch, checkpoint = model
    cli("export", checkpoint, "--format=moco", "--out", tmp_path / "moco.pth.tar")
    content = torch.load(tmp_path / "moco.pth.tar")
    resnet = torchvision.models.get_model(arch, num_classes=128)
    if arch == "resnet18":
        resnet.fc = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), resnet.fc)
    prefix = "module.encoder_q."
    resnet.load_state_dict(
        {n[len(prefix) :]: t for n, t in content["state_dict"].items() if prefix in n}
    )
    assert content["arch"] == arch
    assert_same_features(mocofast.load_backbone(tmp_path / "moco.pth.tar")(IMAGES), checkpoint)


@pytest.mark.usefixtures("real_resnet")
def test_the_authors_layout_has_the_queue_keys_and_optimizer(trained, images, val_images, tmp_path):
    cli("export", trained, "--format=moco", "--out", tmp_path / "moco.pt")
    content, ours = torch.load(tmp_path / "moco.pt"), newest(trained)["tensors"]
    state = content["state_dict"]
    assert torch.equal(state["module.queue"][:, int(state["module.queue_ptr"])], ours["queue"][24])
    assert torch.equal(state["module.encoder_k.fc.2.bias"], ours["key.head.2.bias"])
    first = content["optimizer"]["state"][0]["momentum_buffer"]
    assert torch.equal(first, ours["velocity.backbone.conv1.weight"])
    sets = "--train", images, "--val", val_images, "--image_size=32"
    assert cli("eval", "knn", tmp_path / "moco.pt", *sets) == cli("eval", "knn", trained, *sets)


@pytest.mark.usefixtures("real_resnet")
def test_detectron2s_names(model, tmp_path):
    cli("export", model[1], "--format=detectron2", "--out", tmp_path / "w.pkl")
    content = pickle.loads((tmp_path / "w.pkl").read_bytes())
    assert content["matching_heuristics"] is True
    names = {"stem.conv1.norm.running_var", "res3.0.shortcut.norm.bias", "res5.1.conv2.weight"}
    assert names <= content["model"].keys()


@pytest.mark.parametrize("arch", ["resnet18", "resnet50", "resnet50x2"])
def test_the_real_detectron2_gives_the_same_features(arch, tmp_path):
    python = os.environ.get("DETECTRON2_PYTHON") or pytest.skip("set DETECTRON2_PYTHON to run this")
    checkpoint = untrained(tmp_path / "c.pt", {"model.arch": arch})
    cli("export", checkpoint, "--format=detectron2", "--out", tmp_path / "w.pkl")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    np.save(tmp_path / "pixels.npy", 255 * (IMAGES * std + mean).numpy())
    subprocess.run(
        [python, CHECKOUT / "tests/engine/export/detectron2_features.py", tmp_path], check=True
    )
    assert_same_features(torch.from_numpy(np.load(tmp_path / "features.npy")), checkpoint)


@pytest.mark.parametrize("format", ["torchvision", "timm", "detectron2", "moco"])
def test_an_encoder_that_the_target_lacks_is_refused(format, tmp_path, capsys):
    checkpoint = untrained(tmp_path / "c.pt", {"model.stem": "cifar"})
    assert main(["export", str(checkpoint), f"--format={format}", f"--out={tmp_path}/w.pkl"]) == 2
    assert "cifar stem" in capsys.readouterr().err


def test_an_export_that_fails_its_check_writes_nothing(trained, tmp_path, monkeypatch):
    rename = export_detectron2.their_name
    swap = {"bn1.bias": "bn1.running_mean", "bn1.running_mean": "bn1.bias"}
    monkeypatch.setattr(export_detectron2, "their_name", lambda name: rename(swap.get(name, name)))
    assert main(["export", str(trained), "--format=detectron2", f"--out={tmp_path}/w.pkl"]) == 1
    assert os.listdir(tmp_path) == []


@pytest.mark.usefixtures("real_resnet")
def test_the_export_of_an_unfinished_run_names_its_step(trained, tmp_path, capfd):
    cli("export", trained, "--format=state_dict", "--out", tmp_path / "a.pt")
    assert "is from step 4 of a run of 1,200 steps." in capfd.readouterr().err


def test_the_detector_example_learns(trained, tmp_path):
    cli("export", trained, "--format=torchvision", "--out", tmp_path / "w.pt")
    torch.manual_seed(0)
    losses = detector.train(detector.build_detector(tmp_path / "w.pt", "resnet18"), steps=5)
    assert losses[-1] < losses[0]


def test_detectron2s_pickle_names_nothing_that_numpy_1_lacks(trained, tmp_path):
    class OldNumpy(pickle.Unpickler):
        def find_class(self, module, name):
            assert (module, name) in {("numpy", "ndarray"), ("builtins", "bytearray")}
            return super().find_class(module, name)

    cli("export", trained, "--format=detectron2", "--out", tmp_path / "w.pkl")
    with (tmp_path / "w.pkl").open("rb") as file:
        stem = OldNumpy(file).load()["model"]["stem.conv1.weight"]
    assert np.array_equal(stem, newest(trained)["tensors"]["query.backbone.conv1.weight"])
    assert stem.flags.writeable


@pytest.mark.parametrize(
    "changes", [{"model.stem": "cifar"}, {"model.arch": "timm/test_vit"}], ids=["resnet", "vit"]
)
def test_onnxruntime_runs_it_at_any_batch_size(changes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    checkpoint, out = untrained(tmp_path / "c.pt", changes), tmp_path / "model.onnx"
    assert cli("export", checkpoint, "--format=onnx", "--out", out)["files"] == [str(out)]
    assert marked_as(out) == "weights"  # So a later export may replace it.
    session = onnxruntime.InferenceSession(out)
    for count in (1, 5):
        images = torch.randn(count, 3, 32, 32)
        (features,) = session.run(["features"], {"images": images.numpy()})
        wanted = mocofast.load_backbone(checkpoint)(images)
        torch.testing.assert_close(torch.from_numpy(features), wanted, atol=1e-4, rtol=1e-4)


OWN_INPUT = {"augment.mean": (0.1, 0.2, 0.3), "augment.std": (0.9, 0.5, 0.1)}


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *(("torchvision", name) for name in ("w.pth", "w.safetensors")),
        *(("moco", "w.pth.tar"), ("detectron2", "w.pkl"), ("timm", "folder")),
    ],
)
@pytest.mark.usefixtures("real_resnet")
def test_a_runs_own_mean_and_std_are_printed_and_read_back(
    format, name, val_images, tmp_path, capsys
):
    checkpoint = untrained(tmp_path / "c.pt", OWN_INPUT | {"data.value_range": (0, 4095)})
    assert main(["export", str(checkpoint), "--format", format, "--out", str(tmp_path / name)]) == 0
    assert "mean (0.1, 0.2, 0.3) and std (0.9, 0.5, 0.1)" in capsys.readouterr().out
    config = load_pretrained(tmp_path / name).config
    assert (config.augment.mean, config.augment.std) == tuple(OWN_INPUT.values())
    assert (config.data.image_size, config.data.value_range) == (32, (0, 4095))
    if name == "w.pth":
        options = "--data", val_images, "--workers=0", "--batch_size=40"
        for weights in ("c.pt", name):
            cli("embed", tmp_path / weights, *options, "--out", tmp_path / f"{weights}.npz")
        ours, exported = (np.load(file)["features"] for file in tmp_path.glob("*.npz"))
        np.testing.assert_allclose(exported, ours, rtol=1e-4, atol=1e-4)


def test_a_model_whose_layers_share_tensors(tmp_path):
    original = timm.create_model("coat_lite_tiny", num_classes=0, img_size=32).eval()
    torch.save(original.state_dict(), tmp_path / "w.pth")
    options = "--arch=timm/coat_lite_tiny", "--image_size=32", "--format=timm"
    cli("export", tmp_path / "w.pth", *options, "--out", tmp_path / "e")
    exported = timm.create_model(f"local-dir:{tmp_path / 'e'}", pretrained=True).eval()
    torch.testing.assert_close(exported(IMAGES[..., :32, :32]), original(IMAGES[..., :32, :32]))


@pytest.mark.parametrize("moment", ["list_checkpoints", "testzip"])
def test_a_live_run_may_rotate_its_checkpoint_meanwhile(trained, tmp_path, monkeypatch, moment):
    run = shutil.copytree(trained, tmp_path / "run", copy_function=os.link)
    owner = checkpoint_files if moment == "list_checkpoints" else zipfile.ZipFile
    original = getattr(owner, moment)

    def then_rotate(*args):
        found = original(*args)
        monkeypatch.setattr(owner, moment, original)
        *older, latest = sorted(run.glob("checkpoints/*.pt"))
        latest.rename(latest.with_name("step-000000009.pt"))
        for file in older:
            file.unlink()
        return found

    monkeypatch.setattr(owner, moment, then_rotate)
    cli("export", run, "--format=torchvision", "--out", tmp_path / "w.pt")
    assert (run / "checkpoints/step-000000009.pt").exists()
    stored = newest(trained)["tensors"]["query.backbone.conv1.weight"]
    assert torch.equal(torch.load(tmp_path / "w.pt")["conv1.weight"], stored)
