"""Images that are not RGB, through the loader, the step, the weights and the exports."""

import json

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image

import mocofast
from mocofast.cli import main
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.index.cache import open_index
from mocofast.data.tools.preview import drawable
from mocofast.engine.inputs import make_loader, make_sampler
from mocofast.engine.runtime.plan import Runtime
from tests.engine.steps import ALONE
from tests.engine.training.against_transcription import compare
from tests.engine.weights.test_timm_folder import save
from tests.support import assert_same_tensors, cli, flags, mean_error, newest, picture, tiny

BANDS = {"data.channels": 13, "train.stop_at_step": 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Band b spans up to 100 (b + 1)."""
    folder = tmp_path_factory.mktemp("scenes")
    for number in range(32):
        levels = np.dstack([picture(5 * number + part, 40, 40) for part in range(5)])[..., :13]
        (folder / str(number % 2)).mkdir(exist_ok=True)
        values = levels / 255 * 100 * np.arange(1, 14)
        np.save(folder / f"{number % 2}/{number}.npy", values.astype(np.uint16))
    return folder


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    mocofast.pretrain(tiny(scenes, out := tmp_path_factory.mktemp("run"), BANDS))
    return out


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_thirteen_bands_agree_with_the_transcription():
    keys = {"augment.mean": np.linspace(0.2, 0.8, 13).tolist(), "augment.std": [0.3]}
    assert "query" in compare(ALONE, {"data.channels": 13, **keys}, steps=3)


def test_a_run_measures_what_is_not_given_and_resumes_with_it(scenes, run, tmp_path):
    config = stored(run)
    highs = [high for _, high in config["data"]["value_range"]]
    assert highs == pytest.approx(100 * np.arange(1, 14), rel=0.02)
    assert config["augment"]["mean"] == pytest.approx([0.5] * 13, abs=0.05)
    for stop in (1, 2):
        cli("pretrain", *flags(scenes, tmp_path / "parts", BANDS | {"train.stop_at_step": stop}))
    assert_same_tensors(newest(run)["tensors"], newest(tmp_path / "parts")["tensors"])

    given = {"data.value_range": "[0,1300]", "augment.std": "[0.2]"}
    cli("pretrain", *flags(scenes, tmp_path / "given", BANDS | given))
    config = stored(tmp_path / "given")
    assert (config["data"]["value_range"], config["augment"]["std"]) == ([0, 1300], [0.2])
    assert config["augment"]["mean"][0] == pytest.approx(0.5 / 13, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "--data.channels 13"),
        ({"data.channels": 12}, "--data.channels 13"),
        (BANDS | {"augment.mean": "[0.1,0.2,0.3]"}, "each of the 13"),
        (BANDS | {"data.backend": "dali"}, "13 bands"),
    ],
    ids=str,
)
def test_a_mistake_about_the_bands_is_named(scenes, tmp_path, capsys, keys, cause):
    assert main(["pretrain", *flags(scenes, tmp_path, keys)]) == 2
    assert cause in capsys.readouterr().err


def first_views(path, keys):
    config, index = tiny(path, changes=keys), open_index(path)
    kernels = frozenset({"crop", "color"} if keys.get("data.color") == "fused" else ())
    loader = make_loader(index, config.data, Runtime(ALONE, kernels=kernels))
    return loader.load(make_sampler(config, len(index), ALONE).plan(0)).pixels


def test_the_memory_backends_kernels_give_the_cpu_backends_bands(scenes):
    keys = {"data.channels": 13, "data.value_range": [0, 1300], "train.batch_size": 8}
    fused = first_views(scenes, keys | {"data.backend": "memory", "data.color": "fused"})
    assert fused.shape == (8, 2, 32, 32, 13) and mean_error(fused, first_views(scenes, keys)) < 0.5


def test_grey_jpegs_keep_the_batch_decoders(images):
    if reason := why_unavailable("dali", ALONE.device):
        pytest.skip(reason)
    views = first_views(images, {"data.channels": 1, "data.backend": "dali"})
    assert views.shape[-1] == 1 and mean_error(views, first_views(images, {"data.channels": 1})) < 1


@pytest.mark.parametrize("arch", ["resnet18", "timm/test_vit"])
@pytest.mark.parametrize("channels", [1, 12])
def test_rgb_weights_respond_to_repeated_bands_as_they_did_to_rgb(images, tmp_path, arch, channels):
    start = {"train.stop_at_step": 0, "model.arch": arch}
    mocofast.pretrain(tiny(images, tmp_path / "rgb", start))
    (data := tmp_path / "data").mkdir()
    for number in range(16):
        np.save(data / f"{number}.npy", np.tile(picture(number), 4)[..., :channels])
    keys = start | {"model.init": tmp_path / "rgb", "data.channels": channels}
    mocofast.pretrain(tiny(data, tmp_path / "bands", keys))
    rgb, bands = (mocofast.load_backbone(tmp_path / name) for name in ("rgb", "bands"))
    x = torch.randn(2, min(3, channels), 32, 32)
    wanted = rgb(x.expand(-1, 3, -1, -1))
    torch.testing.assert_close(
        bands(x.repeat(1, max(1, channels // 3), 1, 1)), wanted, atol=1e-4, rtol=0
    )
    assert len(stored(tmp_path / "bands")["augment"]["mean"]) == channels


def test_a_run_from_band_weights_takes_their_settings_and_refuses_others(
    scenes, run, tmp_path, capsys
):
    cli("pretrain", *flags(scenes, tmp_path / "a", {"model.init": run, "train.stop_at_step": 1}))
    ours, theirs = stored(tmp_path / "a"), stored(run)
    assert (
        ours["augment"] == theirs["augment"]
        and ours["data"]["value_range"] == theirs["data"]["value_range"]
    )
    (grey := tmp_path / "grey").mkdir()
    for number in range(16):
        Image.fromarray(picture(number)).save(grey / f"{number}.png")
    assert (
        main(["pretrain", *flags(grey, tmp_path / "b", {"model.init": run, "data.channels": 1})])
        == 2
    )
    assert "Only RGB weights adapt" in capsys.readouterr().err


@pytest.mark.parametrize("arch", ["resnet18", "timm/test_vit"])
def test_another_programs_band_weights_load_and_evaluate(scenes, tmp_path, arch, real_resnet):
    size = {"img_size": 32} if "vit" in arch else {}
    theirs = timm.create_model(
        arch.removeprefix("timm/"), in_chans=13, num_classes=0, **size
    ).eval()
    torch.save(theirs.state_dict(), file := tmp_path / "w.pth")
    x = torch.randn(2, 13, 32, 32)
    torch.testing.assert_close(mocofast.load_backbone(file, arch)(x), theirs(x))
    assert (
        mocofast.evaluate(file, scenes, scenes, arch=arch, image_size=32, workers=0)["images"] == 32
    )


def test_exports_state_their_bands_and_load_again(scenes, tmp_path, real_resnet):
    mocofast.pretrain(tiny(scenes, run := tmp_path / "run", BANDS | {"train.stop_at_step": 0}))
    x, config = torch.randn(2, 13, 32, 32), stored(run)
    wanted = mocofast.load_backbone(run)(x)
    for format, name in (
        ("timm", "timm"),
        ("torchvision", "w.pth"),
        ("moco", "m.pth"),
        ("detectron2", "d.pkl"),
    ):
        found = cli("export", run, f"--format={format}", "--out", tmp_path / name)
        assert (found["channels"], found["value_range"]) == (13, config["data"]["value_range"])
        torch.testing.assert_close(mocofast.load_backbone(tmp_path / name)(x), wanted)
    described = json.loads((tmp_path / "timm/config.json").read_text())["pretrained_cfg"]
    assert (described["input_size"][0], described["mean"]) == (13, config["augment"]["mean"])
    theirs = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    torch.testing.assert_close(theirs(x), wanted)


def test_preview_and_similar_draw_every_band(scenes, run, tmp_path):
    cli("data", "preview", *flags(scenes, tmp_path / "p.png", {"data.channels": 13}))
    cli("similar", run, "--data", scenes, "--out", tmp_path / "s.png", "--workers=0")
    assert all(np.asarray(Image.open(tmp_path / name)).std() > 30 for name in ("p.png", "s.png"))
    for count in (1, 2, 4, 13):
        assert all(np.any(drawable(200 * one[None, None])) for one in np.eye(count, dtype=np.uint8))


@pytest.mark.slow
def test_a_class_that_shows_only_in_the_fourth_band_is_learnt_only_with_it(tmp_path, whole_sample):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:32, :32]
    for number in range(512):
        wave = (x, y, x + y, x - y)[number % 4] * rng.uniform(0.5, 1.2) + rng.uniform(0, 7)
        fourth = (128 + 50 * np.sin(wave)).astype(np.uint8)
        rgb = rng.integers(96, 160, (32, 32, 3), np.uint8)
        for name, values in ("rgb", rgb), ("all", np.dstack([rgb, fourth])):
            (folder := tmp_path / name / str(number % 4)).mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{number}.npy", values)
    found = {}
    for name, channels in ("rgb", 3), ("all", 4):
        keys = {
            "data.path": tmp_path / name,
            "data.channels": channels,
            "out": tmp_path / f"run-{name}",
        }
        keys |= {"augment.flip_p": 0, "train.epochs": 12, "data.workers": 0}
        keys |= {"train.precision": "fp32"}
        found[name] = mocofast.pretrain(mocofast.Config.preset("fast-cpu").override(keys))
    print({name: (each.knn_before, each.knn_after) for name, each in found.items()})
    assert found["rgb"].knn_after < 33 and found["all"].knn_after > 80


def test_a_timm_folder_of_one_channel_loads_as_it_is(tmp_path):
    folder = save(tmp_path / "m", "test_vit", {"img_size": 32, "in_chans": 1}, dict)
    x, theirs = torch.randn(2, 1, 32, 32), timm.create_model(f"local-dir:{folder}", pretrained=True)
    wanted = theirs.eval().forward_head(theirs.forward_features(x), pre_logits=True)
    torch.testing.assert_close(mocofast.load_backbone(folder)(x), wanted)
