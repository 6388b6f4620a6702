"""Other people's files: the features are their owner's, or the refusal has the real cause."""

import argparse
import collections
import os

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import mocofast
from mocofast import Config, UsageError
from mocofast.engine.checkpoint import files
from mocofast.engine.training.settings import Request
from mocofast.engine.weights.initial import lacks_head, load_init
from mocofast.engine.weights.loading import load_at_size
from tests.engine.steps import ALONE
from tests.engine.weights.owners import PROBE, assert_features, prefixed, varied
from tests.support import cli, newest, tiny

SMALL = "(depth=1, embed_dim=24, num_heads=2)"


def resnet(cifar_stem=False):
    """timm's, as small as the tests make ours."""
    model = timm.create_model(
        "resnet18", num_classes=0, channels=(16, 32, 64, 128), layers=(1, 1, 1, 1)
    )
    model.conv1, model.bn1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
    model.layer1[0] = timm.models.resnet.BasicBlock(16, 16)
    if cifar_stem:
        model.conv1, model.maxpool = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.Identity()
    return varied(model)


def vit(name, **arguments):
    small = {"depth": 1, "embed_dim": 24, "num_heads": 2, "num_classes": 0}
    return varied(timm.create_model(name, **small, **arguments))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "w.pth"


@pytest.mark.parametrize(
    ("wrap", "keys"),
    [
        (lambda a, b: {"state_dict": a, "state_dict_ema": b}, ["state_dict", "state_dict_ema"]),
        (
            lambda a, b: {
                "student": prefixed(a, "module.backbone.") | {"module.head.w": torch.ones(2)},
                "teacher": prefixed(b, "backbone."),
            },
            ["student", "teacher"],
        ),
        (lambda a, b: {"x": {"y": {"on": a, "off": {"net": b}}}}, ["x.y.on", "x.y.off"]),
        (lambda a, b: a | prefixed(b, "ema."), [".", "ema"]),
        (
            lambda a, b: {"net": prefixed(a, "encoder_q."), "ema": prefixed(b, "encoder_q.")},
            ["net", "ema"],
        ),
    ],
    ids=["ema", "dino", "deep", "nested", "moco"],
)
def test_several_networks_are_listed_and_a_key_takes_one(file, wrap, keys):
    models = resnet(), resnet()
    torch.save(wrap(*(model.state_dict() for model in models)), file)
    with pytest.raises(UsageError, match="several networks") as refusal:
        mocofast.load_backbone(file, arch="resnet18")
    assert str(refusal.value).split()[-2:] == [f"{file}:{key}" for key in keys]
    for key, model in zip(keys, models, strict=True):
        assert_features(f"{file}:{key}", model(PROBE))
    with pytest.raises(UsageError, match="no tensors under `other`"):
        mocofast.load_backbone(f"{file}:other")


def test_a_key_starts_a_run_and_names_a_runs_key_encoder(images, tmp_path):
    student, teacher, file = resnet(), resnet(), tmp_path / "at 12:30.safetensors"
    pair = prefixed(student.state_dict(), "m.student.") | prefixed(teacher.state_dict(), "m.ema.")
    save_file(pair, file)
    run, start = tmp_path / "run", {"model.init": f"{file}:ema", "train.stop_at_step": 1}
    keys = start | {"moco.momentum": 1.0, "model.freeze_bn": True, "optim.head_only_epochs": 0}
    mocofast.pretrain(tiny(images, run, keys | {"optim.backbone_lr_scale": 1}))
    assert_features(f"{run}:key", teacher(PROBE))
    assert not torch.allclose(mocofast.load_backbone(run)(PROBE), teacher(PROBE))
    with pytest.raises(UsageError, match="several networks"):
        mocofast.load_backbone(file)


def test_one_network_stored_twice_or_beside_its_optimizer_needs_no_key(file):
    model = resnet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(PROBE).sum().backward()
    optimizer.step()
    state = model.state_dict()
    torch.save({"a": state, "b": state, "optimizer": optimizer.state_dict()}, file)
    assert_features(file, model(PROBE))


@pytest.mark.parametrize("cifar_stem", [False, True])
def test_numbered_layers(file, cifar_stem):
    model = resnet(cifar_stem)
    layers = [layer for layer in model.children() if not isinstance(layer, nn.Identity)]
    numbered = nn.Sequential(*layers, nn.Linear(128, 10)).state_dict()
    torch.save({"state_dict": prefixed(numbered, "encoder_q.net." if cifar_stem else "b.")}, file)
    assert_features(file, model(PROBE))
    torch.save(nn.Sequential(*layers[:-1], nn.Conv2d(128, 8, 1)).state_dict(), file)
    with pytest.raises(UsageError, match="no place for 2 of its tensors"):
        mocofast.load_backbone(file)


def test_numbers_show_a_missing_max_pool(file):
    layers = [layer for layer in resnet().children() if not isinstance(layer, nn.MaxPool2d)]
    torch.save(nn.Sequential(*layers).state_dict(), file)
    with pytest.raises(UsageError, match="no max-pool"):
        mocofast.load_backbone(file)


@pytest.mark.parametrize("head", [nn.Linear(128, 8), nn.Sequential(nn.Linear(128, 8))])
def test_the_authors_layout_with_the_cifar_stem(file, head):
    query, key = resnet(cifar_stem=True), resnet(cifar_stem=True)
    fc = prefixed(head.state_dict(), "fc.")
    state = prefixed(query.state_dict() | fc, "module.encoder_q.")
    torch.save({"state_dict": state | prefixed(key.state_dict() | fc, "module.encoder_k.")}, file)
    assert_features(file, query(PROBE))
    assert_features(f"{file}:encoder_k", key(PROBE))
    embedding = load_at_size(file, None, None).features("head")(PROBE)
    torch.testing.assert_close(embedding, head(query(PROBE)))


@pytest.mark.parametrize(
    ("query", "key"), [("encoder_q.", "encoder_k."), ("base_encoder.", "momentum_encoder.")]
)
def test_the_authors_layouts_around_one_of_timms_models(file, query, key):
    models = [vit("vit_tiny_patch16_224", img_size=32) for _ in range(2)]
    torch.save(
        prefixed(models[0].state_dict(), query) | prefixed(models[1].state_dict(), key), file
    )
    assert_features(file, models[0](PROBE), arch=f"timm/vit_tiny_patch16_224{SMALL}")


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return np.save, (str(self.path), 1)


@pytest.mark.parametrize("is_zip", [True, False])
def test_objects_beside_the_weights_are_passed_over_and_never_run(file, is_zip):
    model, marker = resnet(), file.with_name("executed.npy")
    beside = {"best": np.float64(0.7), "epoch": np.int64(3), "rng": np.random.get_state()}
    beside["args"] = argparse.Namespace(out=file, **({"hook": Marker(marker)} if is_zip else {}))
    torch.save({"model": model.state_dict(), **beside}, file, _use_new_zipfile_serialization=is_zip)
    assert_features(file, model(PROBE))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        ({"model": nn.Linear(1, 1)}, "torch.nn.modules.linear.Linear"),
        ({"w": torch.ones(1), "log": collections.defaultdict(list, a=[1])}, "defaultdict"),
    ],
)
def test_an_object_that_needs_its_code_is_named(file, content, named):
    torch.save(content, file)
    with pytest.raises(UsageError, match=rf"only their own code.*{named}.*state_dict\(\)"):
        mocofast.load_backbone(file)


def test_dinov2s_registers_are_loaded_or_refused_but_never_dropped(file):
    model = vit("vit_small_patch14_reg4_dinov2", img_size=28)
    state = model.state_dict() | {"mask_token": torch.zeros(1, 24)}
    # The authors give the class token a position, and the registers none.
    position = torch.randn(1, 1, 24)
    state["register_tokens"] = nn.init.normal_(state.pop("reg_token"))
    state["cls_token"] = state["cls_token"] - position
    state["pos_embed"] = torch.cat([position, state["pos_embed"]], dim=1)
    torch.save(state, file)
    ours = mocofast.load_backbone(file, arch=f"timm/vit_small_patch14_reg4_dinov2{SMALL}")
    torch.testing.assert_close(ours(PROBE[..., :28, :28]), model(PROBE[..., :28, :28]))
    with pytest.raises(UsageError, match=r"no place for 1 .* register_tokens"):
        mocofast.load_backbone(file, arch=f"timm/vit_small_patch14_dinov2{SMALL}")


@pytest.mark.parametrize("name", ["norm_pre.weight", "dist_token", "fc_norm.bias", "conv_head.w"])
def test_only_a_head_is_left_out(file, name):
    for model, arch in (resnet(), None), (vit("test_vit", img_size=32), f"timm/test_vit{SMALL}"):
        heads = dict.fromkeys(["projection_head.0.weight", "decoder_pred.bias"], torch.ones(2))
        torch.save(model.state_dict() | heads | {"step": torch.tensor(7)}, file)
        assert_features(file, model(PROBE), arch=arch)
        torch.save(model.state_dict() | {name: torch.ones(2)}, file)
        with pytest.raises(UsageError, match=f"no place for 1 .* {name}"):
            mocofast.load_backbone(file, arch=arch)


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2", "flexivit_small", "eva02_tiny_patch14_224"]
)
def test_a_vit_keeps_its_size_or_is_resampled_as_timm_does(file, name):
    patch = 14 if "14" in name else 16
    model, arch = vit(name, img_size=3 * patch), f"timm/{name}{SMALL}"
    torch.save(model.state_dict(), file)
    smaller = timm.create_model(
        name,
        True,
        pretrained_cfg_overlay={"file": file, "custom_load": False},
        img_size=2 * patch,
        depth=1,
        embed_dim=24,
        num_heads=2,
        num_classes=0,
    ).eval()
    for size, theirs in (None, model), (2 * patch, smaller):
        weights = load_at_size(file, arch, size)
        assert weights.config.data.image_size == (size or 3 * patch)
        probe = torch.randn(1, 3, *[weights.config.data.image_size] * 2)
        torch.testing.assert_close(weights.backbone()(probe), theirs(probe))


def test_another_patch_size_is_not_resampled(file):
    state = vit("vit_small_patch16_224", img_size=32).state_dict()
    torch.save(state | {"mask_token": torch.zeros(1, 24)}, file)
    with pytest.raises(UsageError, match="is no timm/vit_small_patch32_224"):
        mocofast.load_backbone(file, arch=f"timm/vit_small_patch32_224{SMALL}")


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224.augreg_in21k", "vit_base_patch32_clip_224.openai"]
)
def test_a_tag_brings_its_normalisation(file, name):
    torch.save(vit(name).state_dict(), file)
    arch, theirs = f"timm/{name}{SMALL}", timm.get_pretrained_cfg(name)
    for config in (
        load_at_size(file, arch, None).config,
        Request(Config().override({"model.arch": arch, "model.init": file}), ALONE).draft,
    ):
        assert (config.augment.mean, config.augment.std) == (theirs.mean, theirs.std)
        assert config.augment.mean != Config().augment.mean
    with pytest.raises(UsageError, match=f"no weights {name}x. It has: "):
        mocofast.load_backbone(file, arch=f"timm/{name}x")


def test_weights_that_state_no_normalisation_leave_a_presets_own(file):
    torch.save(resnet().state_dict(), file)
    asked = Config.preset("cifar10").override({"model.init": file})
    settled = Request(asked, ALONE).draft
    assert settled.augment == asked.augment != Config().augment
    assert (asked.model.stem, settled.model.stem) == ("cifar", "imagenet")


def test_a_presets_arch_is_no_guess_at_a_files(file):
    """DeiT-S has the tensors of MoCo v3's ViT-S, and half its heads."""
    torch.save(timm.create_model("vit_small_patch16_224", depth=1).state_dict(), file)
    with pytest.raises(UsageError, match=r"with --model\.arch"):
        Request(Config.preset("v3-vit-s").override({"model.init": file}), ALONE)


def test_an_arch_that_the_weights_contradict_is_refused(file):
    torch.save(resnet().state_dict(), file)
    with pytest.raises(UsageError, match="is a resnet18, not a resnet50"):
        mocofast.load_backbone(file, arch="resnet50")


def test_the_digest_is_of_the_weights_and_not_of_their_file(tmp_path):
    def described(name, content, key=""):
        (save_file if name.endswith("tensors") else torch.save)(content, tmp_path / name)
        config = Config().override({"model.init": f"{tmp_path / name}{key}"})
        return lacks_head(load_init(config), config), load_init(config).digest()

    state = resnet().state_dict()
    other = state | {"layer4.0.bn2.running_var": state["layer4.0.bn2.running_var"] + 1e-6}
    is_headless, digest = described("a.pt", state)
    assert is_headless and described("b.safetensors", prefixed(state, "x.")) == (True, digest)
    assert described("c.pt", {"a": other, "b": state}, ":b")[1] == digest
    assert described("c.pt", {"a": other, "b": state}, ":a")[1] != digest
    mlp = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    for head, fits in (mlp, True), (mlp[0], False):
        moco = prefixed(state | head.state_dict(prefix="fc."), "encoder_q.")
        assert described("d.pt", moco)[0] != fits


@pytest.fixture
def own_run(images, tmp_path):
    own = {"augment.mean": [0.1, 0.2, 0.3], "augment.std": [0.4, 0.5, 0.6], "data.image_size": 24}
    own |= {"train.stop_at_step": 0, "data.value_range": [0, 4095]}
    mocofast.pretrain(tiny(images, tmp_path / "run", own))
    return tmp_path / "run"


def test_our_exports_are_read_back_with_their_input_settings(own_run, tmp_path, monkeypatch):
    formats = {"w.pt": "torchvision", "w.safetensors": "torchvision", "w.pth.tar": "moco"}
    for name, format in (formats | {"w.pkl": "detectron2"}).items():
        cli("export", own_run, f"--format={format}", "--out", tmp_path / name)
        read = load_at_size(tmp_path / name, None, None).config
        assert (read.augment.mean, read.augment.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6)), name
        assert (read.data.image_size, read.data.value_range) == (24, (0, 4095))
        assert load_at_size(tmp_path / name, None, 40).config.data.image_size == 40


def test_a_new_run_takes_the_weights_normalisation_unless_it_is_named(own_run, images, tmp_path):
    start = {"model.init": own_run, "train.stop_at_step": 0, "augment.std": Config().augment.std}
    mocofast.pretrain(tiny(images, tmp_path / "next", start))
    augment = newest(tmp_path / "next")["config"]["augment"]
    assert (augment["mean"], augment["std"]) == ((0.1, 0.2, 0.3), Config().augment.std)


def test_a_live_run_may_rotate_its_checkpoint_meanwhile(own_run, monkeypatch):
    wanted, listing = mocofast.load_backbone(own_run)(PROBE), files.list_checkpoints

    def list_then_rotate(folder):
        found = listing(folder)
        if found and found[0].name == "step-000000000.pt":
            os.rename(found[0], folder / "step-000000001.pt")
        return found

    monkeypatch.setattr(files, "list_checkpoints", list_then_rotate)
    assert_features(own_run, wanted)
    assert load_at_size(own_run, None, None).file.name == "step-000000001.pt"


@pytest.mark.parametrize(
    "url", ["s3://bucket/w.pth", "https://me:secret@127.0.0.1:1/w.pt?sig=secret"]
)
def test_a_url_is_refused_as_one(url):
    with pytest.raises(UsageError, match="is a URL") as refusal:
        mocofast.load_backbone(url)
    assert "secret" not in str(refusal.value)
