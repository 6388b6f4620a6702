"""A timm folder gives timm's own features: loaded, in a run, after a resume, and exported."""

import json
import logging
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import timm
import torch
from timm.models import _registry

import mocofast
from mocofast import UsageError
from mocofast.cli import main
from mocofast.engine.models.timm_name import TimmName
from mocofast.engine.weights.loading import load_at_size
from tests.engine.weights.owners import PROBE, assert_features, varied
from tests.support import assert_same_tensors, cli, flags, newest, tiny

FOLDERS = {
    "fbnetc_100": {},  # timm gives it another epsilon when it loads weights.
    "test_vit": {"num_heads": 4, "global_pool": "avg", "dynamic_img_size": True, "img_size": 32},
    "resnet18": {"act_layer": "silu", "channels": [8, 8, 8, 8], "drop_path_rate": 0.1},
}


def save(folder, name, arguments, change=lambda state: state):
    model = varied(timm.create_model(name, num_classes=3, **arguments))
    trained = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3}
    trained |= {key: model.pretrained_cfg[key] for key in ("classifier", "fixed_input_size")}
    described = {"architecture": name, "num_classes": 3, "model_args": arguments}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(described | {"pretrained_cfg": trained}))
    torch.save(change(model.state_dict()), folder / "pytorch_model.bin")
    return folder


def timms_features(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()(PROBE)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_its_model_trains_resumes_and_goes_back_to_timm(images, tmp_path, name):
    folder, run = save(tmp_path / "theirs", name, FOLDERS[name]), tmp_path / "run"
    recipe = {"model.arch": f"timm/{name}", "model.init": folder, "model.head_width": 16}
    recipe |= {"optim.head_only_epochs": 0}
    mocofast.pretrain(tiny(images, run, recipe | {"train.stop_at_step": 0}))
    for source in (folder, folder / "pytorch_model.bin", run):
        assert_features(source, timms_features(folder))
    assert newest(run)["config"]["augment"]["std"] == (0.25,) * 3

    mocofast.pretrain(tiny(images, run, recipe | {"train.stop_at_step": 1}))
    auto = recipe | {"model.arch": "auto", "train.stop_at_step": 1}
    mocofast.pretrain(tiny(images, tmp_path / "whole", auto))
    assert_same_tensors(newest(run)["tensors"], newest(tmp_path / "whole")["tensors"])
    folder.rename(tmp_path / "gone")
    cli("export", run, "--format=timm", "--out", tmp_path / "ours")
    assert_features(run, timms_features(tmp_path / "ours"))


def test_fbnetc_from_scratch_keeps_the_epsilon_that_it_trained_with(tmp_path):
    model = varied(timm.create_model("fbnetc_100", num_classes=0))
    torch.save(model.state_dict(), tmp_path / "w.pt")
    cli(
        "export",
        tmp_path / "w.pt",
        "--arch=timm/fbnetc_100",
        "--format=timm",
        "--out",
        tmp_path / "m",
    )
    torch.testing.assert_close(timms_features(tmp_path / "m"), model(PROBE))
    assert_features(tmp_path / "m", model(PROBE))
    tagged = mocofast.load_backbone(tmp_path / "w.pt", arch="timm/fbnetc_100.rmsp_in1k")
    assert tagged.bn1.eps == 1e-3


def test_a_model_that_timm_would_build_otherwise_is_refused(tmp_path, monkeypatch):
    folder = save(tmp_path / "m", "test_efficientnet", {})
    usual = _registry.model_entrypoint("test_efficientnet")
    monkeypatch.setitem(
        _registry._model_entrypoints,
        "test_efficientnet",
        lambda pretrained, **rest: usual(pretrained, bn_eps=0.1 if pretrained else 0.2, **rest),
    )
    with pytest.raises(UsageError, match="other layers when it loads weights"):
        mocofast.load_backbone(folder)


def test_arch_overrides_the_folders_name_or_is_refused(tmp_path):
    small = {"depth": 1, "embed_dim": 24, "num_heads": 2, "img_size": 32}

    def larger_mlp(state):  # So that its activation matters.
        return {name: 20 * t if ".mlp." in name else t for name, t in state.items()}

    folder = save(tmp_path / "m", "vit_base_patch32_clip_224", small, larger_mlp)
    quick = "vit_base_patch32_clip_quickgelu_224"
    theirs = timm.create_model(quick, num_classes=3, **small)
    theirs.load_state_dict(torch.load(folder / "pytorch_model.bin"))
    theirs.reset_classifier(0)
    assert not torch.allclose(theirs.eval()(PROBE), timms_features(folder), atol=1e-3)
    assert_features(folder, theirs(PROBE), arch=f"timm/{quick}")
    assert load_at_size(folder, f"timm/{quick}", None).config.augment.std == (0.25,) * 3
    for arch in "resnet50", "vit_base", "timm/vit_base_patch16_clip_224":
        with pytest.raises(UsageError, match=f"(not a|is no) {arch}"):
            mocofast.load_backbone(folder, arch=arch)


def test_an_older_layout_is_converted_by_timm(tmp_path):
    def flat_patches(state):
        return state | {"patch_embed.proj.weight": state["patch_embed.proj.weight"].flatten(1)}

    folder = save(tmp_path / "m", "test_vit", {"img_size": 32}, flat_patches)
    assert_features(folder, timms_features(folder))


@pytest.mark.parametrize(
    ("arguments", "change", "cause"),
    [
        ({}, lambda s: s | {"reg_token": torch.ones(1, 4, 64)}, "no place .* reg_token"),
        ({}, lambda s: {n: t for n, t in s.items() if n != "norm.bias"}, "lacks 1 .* norm.bias"),
        ({"img_size": [32, 16]}, dict, "32 x 16 px"),
    ],
)
def test_a_folder_is_loaded_strictly(tmp_path, arguments, change, cause):
    folder = save(tmp_path / "m", "test_vit", {"img_size": 32} | arguments, change)
    with pytest.raises(UsageError, match=cause):
        mocofast.load_backbone(folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("(depth=print(1))", "Cannot read"),
        ("(3)", "Cannot read"),
        ("(depth=1)(depth=2)", "Cannot read"),
        ("(checkpoint_path='x.pt')", "no part of a backbone"),
        ("(features_only=True)", "one vector"),
        ("(deep=1)", "timm cannot build"),
    ],
)
def test_a_mistake_in_the_arguments(images, tmp_path, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        mocofast.pretrain(tiny(images, tmp_path, {"model.arch": f"timm/test_vit{arguments}"}))


def test_the_password_of_a_hubs_mirror_is_not_printed(tmp_path, monkeypatch, caplog):
    statuses = iter([503, 503])

    class Busy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(next(statuses, 403))

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        mirror = {"endpoint": f"http://me:hunter2@{address}", "cache_dir": tmp_path}
        download = partial(huggingface_hub.hf_hub_download, **mirror)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
        with pytest.raises(UsageError, match="Cannot download") as refusal:
            mocofast.load_backbone("hf-hub:a/b")
        server.shutdown()
    assert address in caplog.text and "hunter2" not in f"{caplog.text}{refusal.value}"


def test_a_name_is_written_as_it_is_read():
    name = TimmName("x", {"eps": 1e-5, "pool": "it's (a.b)", "sizes": [1, 2], "no": None}, "t")
    assert TimmName.of(str(name)) == name and TimmName.of(str(name)).tag == "t"


@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "test_vit.r160_in1k"])
def test_a_tag_alone_starts_no_run(images, tmp_path, capsys, name):
    words = flags(images, tmp_path / "run", {"model.arch": f"timm/{name}"})
    assert main(["pretrain", *words]) == 2
    assert f"--model.init hf-hub:timm/{name}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_stored_run_with_a_tag_alone_continues(images, tmp_path):
    mocofast.pretrain(
        tiny(images, tmp_path, {"model.arch": "timm/resnet18", "train.stop_at_step": 0})
    )
    content, config = newest(tmp_path), tmp_path / "config.yaml"
    content["config"]["model"]["arch"] = "timm/resnet18.a1_in1k"
    torch.save(content, tmp_path / "checkpoints/step-000000000.pt")
    config.write_text(config.read_text().replace("timm/resnet18", "timm/resnet18.a1_in1k"))
    assert cli("pretrain", "--out", tmp_path, "--train.stop_at_step=1")["step"] == 1
