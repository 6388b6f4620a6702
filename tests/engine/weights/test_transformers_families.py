"""Each supported family, against its own image processor and its own classifier."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

import mocofast
from mocofast import Config, UsageError
from mocofast.cli import main
from mocofast.engine.models.admission import require_trainable
from mocofast.engine.models.feature_maps import features_and_maps, map_widths
from mocofast.engine.models.transformers_families import FAMILIES
from mocofast.engine.models.transformers_model import library
from mocofast.engine.weights.loading import load_pretrained
from tests.engine.weights.owners import varied
from tests.support import CHECKOUT, cli, flags, losses, newest, picture

if not find_spec("transformers"):
    pytest.skip("it needs transformers", allow_module_level=True)
transformers = library()

SIZE = 64
VIT = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
VIT |= {"image_size": SIZE, "intermediate_size": 16, "initializer_range": 0.2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "initializer_range": 0.2}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "image_size": SIZE}
MOBILE = {"depth_multiplier": 0.1, "initializer_range": 0.3}
TINY = {
    "beit": VIT | {"use_relative_position_bias": True},
    "bit": STAGES | {"embedding_size": 8, "hidden_sizes": [32, 64], "num_groups": 2},
    "convnext": STAGES | {"num_stages": 2},
    "convnextv2": STAGES | {"num_stages": 2},
    "deit": VIT,
    "dinov2": VIT,
    "dinov2_with_registers": VIT,
    "dinov3_convnext": STAGES,
    "dinov3_vit": VIT | {"num_register_tokens": 2, "pos_embed_shift": 0.1, "pos_embed_jitter": 1.2},
    "efficientnet": {
        "width_coefficient": 0.1,
        "depth_coefficient": 0.1,
        "hidden_dim": 128,
        "initializer_range": 0.4,
    },
    "focalnet": {"embed_dim": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "image_size": SIZE},
    "ijepa": VIT,
    "mobilenet_v1": MOBILE | {"initializer_range": 0.45},
    "mobilenet_v2": MOBILE,
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
    "mobilevitv2": {"width_multiplier": 0.06, "n_attn_blocks": [1, 1, 1], "initializer_range": 0.3},
    "regnet": STAGES | {"embedding_size": 8, "groups_width": 4},
    "resnet": STAGES | {"embedding_size": 8},
    "swin": SWIN,
    "swinv2": SWIN,
    "vit": VIT,
    "vit_mae": VIT,
    "vit_msn": VIT,
}
# transformers has no classifier for these. Their authors' probes take the class token.
WITHOUT_CLASSIFIER = {"dinov3_convnext", "dinov3_vit", "vit_mae"}


def own_processor(family, **settings):
    """The family's processor, at a size that leaves our square pictures as they are."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    shared = {"dinov3_convnext": "dinov3_vit", "dinov2_with_registers": "dinov2"}
    names = IMAGE_PROCESSOR_MAPPING_NAMES[shared.get(family, family)]
    kind = getattr(transformers, names["torchvision"])
    size = dict.fromkeys(kind.size, SIZE)
    whole = {"crop_pct": 1.0} if hasattr(kind, "crop_pct") else {}
    crop = {"height": SIZE, "width": SIZE}
    return kind(size=size, crop_size=crop, **whole | settings)


def saved(family, folder, **processor_settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY[family])
    has_classifier = family not in WITHOUT_CLASSIFIER
    auto = (
        transformers.AutoModelForImageClassification if has_classifier else transformers.AutoModel
    )
    if family == "deit":  # `auto` would choose its variant with a teacher's head.
        model = auto._model_mapping[type(config)][0](config)
    else:
        model = auto.from_config(config)
    varied(model).save_pretrained(folder)
    own_processor(family, **processor_settings).save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(3):
        Image.fromarray(picture(number, SIZE, SIZE)).save(folder / f"{number}.png")
    return folder


def processed(folder, pictures):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    opened = [Image.open(file) for file in sorted(pictures.iterdir())]
    return AutoImageProcessor.from_pretrained(folder)(opened, return_tensors="pt").pixel_values


@torch.no_grad()
def their_features(model, pixels):
    family = model.config.model_type
    if family in WITHOUT_CLASSIFIER:
        model.config.mask_ratio = 0.0
        return model(pixels).last_hidden_state[:, 0]
    taken = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0].flatten(1)))
    model(pixels)
    # DINOv2's classifier takes the class token, and after it the mean of the patches.
    return taken[0][:, : VIT["hidden_size"]] if family.startswith("dinov2") else taken[0]


def embedded(weights, pictures, out, *options):
    cli("embed", weights, "--data", pictures, "--out", out, "--workers=0", *options)
    return torch.from_numpy(np.load(out)["features"])


def assert_same_features(ours, theirs):
    assert (theirs[0] - theirs[1]).abs().max() > 2e-3, "the model ignores its input"
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_its_processors_input_and_gives_its_classifiers_features(
    family, pictures, tmp_path
):
    folder, model = saved(family, tmp_path / "theirs")
    wanted, inputs = processed(folder, pictures), []

    def record(module, _, keywords, output):
        if type(module) is transformers.MODEL_MAPPING[type(model.config)]:
            inputs.append(keywords["pixel_values"])

    with torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True):
        ours = embedded(folder, pictures, tmp_path / "f.npz")
    torch.testing.assert_close(inputs[-1], wanted, atol=1e-4, rtol=0)
    assert_same_features(ours, their_features(model, wanted))
    require_trainable(load_pretrained(folder).config)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 70]}),
        ("vit", {"do_normalize": False, "rescale_factor": 1 / 127.5}),
        ("efficientnet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("mobilevit", {"do_flip_channel_order": False}),
    ],
)
def test_a_processors_other_settings_count(family, settings, pictures, tmp_path):
    folder, model = saved(family, tmp_path / "theirs", **settings)
    wanted = their_features(model, processed(folder, pictures))
    assert_same_features(embedded(folder, pictures, tmp_path / "f.npz"), wanted)


@pytest.mark.parametrize(
    ("channels", "settings", "mean"),
    [
        (1, {"image_mean": [0.3], "image_std": [0.2]}, (0.3,)),
        (4, {"image_mean": [0.1, 0.2, 0.3, 0.4], "image_std": [0.2] * 4}, (0.1, 0.2, 0.3, 0.4)),
        (4, {"do_normalize": False}, (0, 0, 0, 0)),
        (4, {}, None),  # The processor's three means cannot be for this model.
    ],
)
def test_a_processor_for_other_than_rgb(channels, settings, mean, tmp_path):
    config = transformers.ViTConfig(**VIT, num_channels=channels)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    own_processor("vit", **settings).save_pretrained(tmp_path)
    assert load_pretrained(tmp_path).config.named.get("augment.mean") == mean


def test_mobilevit_gets_bgr_even_without_its_processor(pictures, tmp_path):
    folder, model = saved("mobilevit", tmp_path / "theirs")
    wanted = their_features(model, processed(folder, pictures))
    (folder / "preprocessor_config.json").unlink()
    ours = embedded(folder, pictures, tmp_path / "f.npz", f"--image_size={SIZE}")
    assert_same_features(ours, wanted)


@pytest.mark.parametrize("family", ["vit_mae", "ijepa", "mobilevit", "dinov3_vit"])
def test_a_special_family_trains_and_its_export_keeps_its_input_and_features(
    family, images, pictures, tmp_path
):
    folder, model = saved(family, tmp_path / "theirs")
    run, out = tmp_path / "run", tmp_path / "out"
    job = "--model.init", folder, "--data.path", images, "--out", run, f"--data.image_size={SIZE}"
    options = "--data.workers=0", "--optim.head_only_epochs=0", "--train.precision=fp32"
    cli("pretrain", *job, *options, "--train.stop_at_step=1")
    cli("export", run, "--format=transformers", "--out", out)
    before = their_features(model, processed(folder, pictures))
    after = their_features(type(model).from_pretrained(out), processed(out, pictures))
    assert not after.allclose(before, atol=1e-4)
    for weights in run, out:
        assert_same_features(embedded(weights, pictures, tmp_path / "f.npz"), after)


def test_bgr_with_another_normalisation_is_not_exported_wrongly(images, tmp_path, capsys):
    folder, _ = saved("mobilevit", tmp_path / "theirs")
    keys = {"model.arch": "auto", "model.init": folder, "augment.mean": [0.5]}
    cli("pretrain", *flags(images, tmp_path / "run", keys), "--train.stop_at_step=0")
    assert main(["export", f"{tmp_path}/run", "--format=transformers", f"--out={tmp_path}/o"]) == 2
    assert "BGR" in capsys.readouterr().err and not list(tmp_path.glob("o/*"))


@pytest.mark.parametrize(
    "family", ["poolformer", "cvt", "data2vec-vision", "clip", "bert", "unheard_of"]
)
def test_any_other_family_is_refused_by_name(family, images, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    torch.save({"weight": torch.ones(1)}, file := tmp_path / "w.pt")
    refusal = f"'{family}' models are not supported"
    for source, arch in (tmp_path, None), (file, f"transformers/{family}"):
        with pytest.raises(UsageError, match=f"{refusal}.* vit_mae"):
            mocofast.load_backbone(source, arch)
    job = flags(images, tmp_path / "run", {"model.arch": f"transformers/{family}"})
    assert main(["pretrain", *job]) == 2 and refusal in capsys.readouterr().err


def test_a_size_that_the_model_cannot_take_is_refused(pictures, tmp_path, capsys):
    folder, _ = saved("mobilevitv2", tmp_path / "theirs")
    job = "embed", str(folder), f"--data={pictures}", f"--out={tmp_path}/f.npz"
    assert main([*job, "--image_size=32"]) == 2
    assert "fails on images of 32 px" in capsys.readouterr().err


def name_of(family, settings):
    return f"transformers/{family}({', '.join(f'{k}={v}' for k, v in settings.items())})"


def test_a_typed_name_gets_its_familys_pooling_and_continues(images, tmp_path):
    job = flags(images, tmp_path, {"model.arch": name_of("ijepa", VIT)})
    for step in 1, 2:
        assert cli("pretrain", *job, f"--train.stop_at_step={step}")["step"] == step
    backbone, x = mocofast.load_backbone(tmp_path), torch.randn(2, 3, 32, 32)
    tokens = backbone.model(x, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(backbone(x), tokens.mean(1))


@pytest.mark.parametrize("family", ["ijepa", "data2vec-vision"])
def test_a_run_from_before_the_list_of_families_keeps_its_first_token(
    family, images, tmp_path, monkeypatch
):
    arch = name_of(family, VIT)
    with monkeypatch.context() as before:
        before.setattr("mocofast.engine.weights.initial.completed_arch", lambda arch: arch)
        for out, step in ("whole", 2), ("parts", 1):
            keys = {"model.arch": arch, "train.stop_at_step": step}
            cli("pretrain", *flags(images, tmp_path / out, keys))
    mocofast.pretrain(Config().override({"out": tmp_path / "parts", "train.stop_at_step": 2}))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert newest(tmp_path / "parts")["config"]["model"]["arch"] == arch
    backbone, x = mocofast.load_backbone(tmp_path / "parts"), torch.randn(2, 3, 32, 32)
    tokens = backbone.model(x, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(backbone(x), tokens[:, 0])


def test_the_manual_lists_the_families():
    manual = (CHECKOUT / "docs/weights.md").read_text()
    assert [family for family in FAMILIES if f"`{family}`" not in manual] == []


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_family_gives_feature_maps_that_lie_as_the_image_does(family, tmp_path):
    backbone = mocofast.load_backbone(saved(family, tmp_path)[0])
    assert 1 <= len(map_widths(backbone, family, 3, SIZE)) <= 3
    images = torch.randn(1, 3, SIZE, 2 * SIZE)
    changed = images.clone()
    changed[..., :16, -16:] += 3  # The top right corner.
    before, after = (features_and_maps(backbone, each)[1][0][0] for each in (images, changed))
    moved = (after - before).norm(dim=0)
    row, column = divmod(int(moved.argmax()), moved.shape[1])
    assert row <= moved.shape[0] // 2 and column >= moved.shape[1] // 2
