"""Weights from anywhere. The oracle is the library that made them."""

import argparse
import os
import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torch import nn

import mocofast
from mocofast import Config, UsageError
from mocofast.cli import main
from tests.engine.training.test_gain import hits_of
from tests.engine.training.v3_transcription import head
from tests.engine.weights.owners import PROBE, assert_features, prefixed, varied
from tests.support import TINY, V3, assert_same_tensors, cli, newest, rows, tiny


@pytest.fixture(scope="module")
def resnet():
    """Its state dict with the classifier, and its features."""
    model = varied(torchvision.models.resnet18())
    state = model.state_dict()
    model.fc = nn.Identity()
    return state, model(PROBE)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("w.pth", lambda s: s),
        ("w.safetensors", lambda s: prefixed(s, "backbone.")),
        (
            "w.pt",
            lambda s: {"model": prefixed(s, "module._orig_mod."), "args": argparse.Namespace()},
        ),
        ("w.ckpt", lambda s: {"state_dict": prefixed(s, "net.trunk.") | {"t": torch.ones(1)}}),
        ("w.pth.tar", lambda s: {"state_dict": prefixed(s, "module.encoder_q.")}),
    ],
)
@pytest.mark.usefixtures("real_resnet")
def test_a_state_dict_under_the_usual_prefixes(resnet, tmp_path, name, wrap):
    state, features = resnet
    state = {n: t for n, t in state.items() if not (n.startswith("fc") and name.endswith("tar"))}
    (save_file if name.endswith("tensors") else torch.save)(wrap(state), tmp_path / name)
    assert_features(tmp_path / name, features)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: {n: t for n, t in s.items() if n != "layer3.1.bn2.bias"}, "layer3.1.bn2.bias"),
        (lambda s: s | {"layer2.0.se.weight": torch.ones(1)}, "layer2.0.se.weight"),
        (lambda s: s | {"conv1.weight": torch.ones(64, 3, 5, 5)}, r"\[64, 3, 5, 5\]"),
        (
            lambda s: {"student": s, "teacher": s | {"bn1.bias": -s["bn1.bias"]}},
            r"w.pt:student\s+\S+w.pt:teacher",
        ),
        (lambda s: {"a": torch.ones(1)}, "--arch"),
    ],
    ids=["missing", "extra", "shape", "two", "unknown"],
)
@pytest.mark.usefixtures("real_resnet")
def test_loading_is_strict(resnet, tmp_path, spoil, cause):
    torch.save(spoil(resnet[0]), tmp_path / "w.pt")
    with pytest.raises(UsageError, match=cause):
        mocofast.load_backbone(tmp_path / "w.pt")


@pytest.mark.usefixtures("real_resnet")
def test_it_says_what_it_took(resnet, val_images, tmp_path, capsys):
    torch.save(prefixed(resnet[0], "encoder."), tmp_path / "w.pt")
    options = "--data", val_images, "--image_size=32", "--workers=0", "--out", tmp_path / "f.npz"
    assert cli("embed", tmp_path / "w.pt", *options)["width"] == 512
    said = "resnet18's 100 tensors", "under `encoder.`", "left out 2, such as encoder.fc.weight"
    errors = capsys.readouterr().err
    assert all(words in errors for words in said)
    assert main(["export", f"{tmp_path}/w.pt", "--format=moco", f"--out={tmp_path}/x.pt"]) == 2


def test_any_other_state_dict_needs_its_name(tmp_path):
    model = varied(timm.create_model("test_convnext"))
    torch.save(model.state_dict(), tmp_path / "w.pt")
    model.reset_classifier(0)
    assert_features(tmp_path / "w.pt", model(PROBE), arch="timm/test_convnext")
    with pytest.raises(UsageError, match="is no timm/test_nfnet"):
        mocofast.load_backbone(tmp_path / "w.pt", arch="timm/test_nfnet")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w.pkl", "timm"])
def test_our_own_exports_start_a_run(request, images, tmp_path, name):
    if name == "timm":  # It knows only the real network.
        request.getfixturevalue("real_resnet")
    trained = request.getfixturevalue("trained")
    format = {"w.pkl": "detectron2", "timm": "timm"}.get(name, "torchvision")
    cli("export", trained, f"--format={format}", "--out", tmp_path / name)
    start = {"model.init": tmp_path / name, "train.stop_at_step": 0}
    mocofast.pretrain(tiny(images, tmp_path / "run", start))
    then, now = newest(trained)["tensors"], newest(tmp_path / "run")["tensors"]
    for name in (name for name in then if name.startswith("query.backbone.")):
        assert torch.equal(now[name], then[name])
        assert torch.equal(now[name.replace("query", "key")], then[name])


@pytest.mark.parametrize("name", ["w.pt", "w.pkl", "w.safetensors", "timm/pytorch_model.bin"])
def test_no_file_runs_code(tmp_path, name):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    save_for_hf(timm.create_model("test_vit"), tmp_path / "timm", safe_serialization=False)
    (tmp_path / name).write_bytes(pickle.dumps({"model": Marker()}, protocol=2))
    with pytest.raises(UsageError):
        mocofast.load_backbone(tmp_path / name.partition("/")[0])
    assert not (tmp_path / "executed").exists()


def test_a_pickle_of_numpys_own_arrays_loads(trained, tmp_path):
    """As the first release wrote them."""
    cli("export", trained, "--format=detectron2", "--out", tmp_path / "w.pkl")
    content = pickle.loads((tmp_path / "w.pkl").read_bytes())
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(content, protocol=4))
    assert_features(tmp_path / "old.pkl", mocofast.load_backbone(trained)(PROBE))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"x\.safetensors: No such file"):
        mocofast.load_backbone(tmp_path / "x.safetensors")


@pytest.mark.parametrize("arch", ["resnet18", "vit_small"])
@pytest.mark.usefixtures("real_resnet")
def test_the_v3_authors_layout_is_read_and_written(tmp_path, arch):
    if arch == "resnet18":
        model, name, widths = torchvision.models.resnet18(), "fc", [512, 24, 16]
    else:
        model = timm.models.VisionTransformer(img_size=32, embed_dim=384, num_heads=12)
        name, widths = "head", [384, 24, 24, 16]
    setattr(model, name, head(widths, True))
    state = prefixed(varied(model).state_dict(), "module.base_encoder.")
    state = {key: tensor.clone() for key, tensor in state.items()}
    setattr(model, name, nn.Identity())
    features = model(PROBE)
    setattr(model, name, head(widths, True))
    state |= prefixed(varied(model).state_dict(), "module.momentum_encoder.")
    state |= prefixed(head([16, 24, 16], arch != "resnet18").state_dict(), "module.predictor.")
    torch.save({"epoch": 7, "arch": arch, "state_dict": state}, tmp_path / "theirs.pth.tar")

    assert_features(tmp_path / "theirs.pth.tar", features)
    cli("export", tmp_path / "theirs.pth.tar", "--format=moco", "--out", tmp_path / "ours.pth.tar")
    ours = torch.load(tmp_path / "ours.pth.tar")
    assert (ours["epoch"], ours["arch"]) == (7, arch)
    assert_same_tensors(ours["state_dict"], state)


def adapting(images, out, init, changes):
    keys = {key: TINY[key] for key in TINY if key.startswith(("data", "train"))}
    keys |= {"data.path": images, "out": out, "model.init": init, "model.head_width": 32}
    return Config.preset("adapt").override(keys | changes)


def test_adapt_takes_a_vits_architecture_and_normalisation_to_another_size(images, tmp_path):
    vit = timm.create_model("test_vit").eval()  # For 160 px, with a mean of 0.5.
    save_for_hf(vit, tmp_path / "vit", safe_serialization=True)
    smaller = timm.create_model(f"local-dir:{tmp_path}/vit", True, img_size=32, num_classes=0)
    config = adapting(images, tmp_path / "run", tmp_path / "vit", {"train.stop_at_step": 0})
    mocofast.pretrain(config)
    stored = newest(tmp_path / "run")["config"]
    assert (stored["model"]["arch"], stored["augment"]["mean"]) == ("timm/test_vit", (0.5,) * 3)
    assert_features(tmp_path / "run", smaller.eval()(PROBE))
    (tmp_path / "vit").rename(tmp_path / "gone")
    assert mocofast.pretrain(config.override({"train.stop_at_step": 1})).step == 1


def test_adapt_trains_the_heads_first_and_never_moves_the_statistics(trained, images, tmp_path):
    def moved(stop):
        changes = {"train.stop_at_step": stop, "optim.head_only_epochs": 1}
        mocofast.pretrain(adapting(images, tmp_path, trained, changes))
        return newest(tmp_path)["tensors"]

    start, heads_alone, later = moved(0), moved(6), moved(7)
    for name in (name for name in start if name.startswith("query.")):
        in_backbone = name.startswith("query.backbone.")
        assert torch.equal(heads_alone[name], start[name]) == in_backbone, name
        assert torch.equal(later[name], start[name]) == (in_backbone and "running" in name), name
    # No step of AdamW is much longer than its rate.
    step = (later["query.backbone.conv1.weight"] - start["query.backbone.conv1.weight"]).abs()
    assert 0.2 < step.max() / (0.05 * rows(tmp_path)[-1]["lr"]) < 1.5


def test_the_monitor_measures_the_start_and_warns_below_it(trained, images, tmp_path, monkeypatch):
    accuracies = iter([60, 61, 59])  # The second is for the verdict at step 2.

    def measure(monitor, *_):
        return hits_of(np.arange(100) < next(accuracies), checksum=monitor.checksum)

    monkeypatch.setattr("mocofast.engine.training.monitor.KnnMonitor.measure", measure)
    changes = V3 | {"model.init": trained, "monitor.train": images, "monitor.val": images}
    for stop in (2, 6):  # A resume remembers the start.
        mocofast.pretrain(tiny(images, tmp_path, changes | {"train.stop_at_step": stop}))
    measured = {row["step"]: row["knn_top1"] for row in rows(tmp_path) if "knn_top1" in row}
    assert measured == {0: 60, 6: 59}
    assert "59.00%, below the 60.00%" in rows(tmp_path, "warnings.jsonl")[-1]["message"]
    assert cli("report", tmp_path, "--out", tmp_path / "r.html")["runs"][str(tmp_path)]["loss"]


@pytest.mark.skipif("MOCOFAST_DOWNLOADS" not in os.environ, reason="set MOCOFAST_DOWNLOADS=1")
@pytest.mark.usefixtures("real_resnet")
def test_the_hubs_resnet18_gives_timms_own_features_at_step_0(images, tmp_path):
    hub = "hf-hub:timm/resnet18.a1_in1k"
    wanted = timm.create_model(hub, pretrained=True, num_classes=0).eval()(PROBE)
    mocofast.pretrain(tiny(images, tmp_path, {"model.init": hub, "train.stop_at_step": 0}))
    for source in (hub, tmp_path):
        assert np.allclose(
            mocofast.load_backbone(source)(PROBE).detach(), wanted.detach(), atol=1e-5
        )
