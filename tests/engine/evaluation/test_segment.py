"""`eval segment`, on scenes of coloured rectangles."""

import os
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import mocofast
from mocofast.cli import main
from mocofast.engine.evaluation import segmentation
from tests.support import cli

COLOURS = {0: (200, 40, 40), 3: (40, 200, 40), 7: (40, 40, 200)}


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(segmentation, "_STEPS", 100)


def write_scenes(folder, count, seed):
    """Each has 4 x 6 blocks of 16 px. Its first rows have no class."""
    rng = np.random.default_rng(seed)
    for name in "images", "masks":
        (folder / name).mkdir(parents=True)
    for number in range(count):
        mask = rng.choice(list(COLOURS), (4, 6)).repeat(16, 0).repeat(16, 1).astype(np.uint8)
        picture = np.array([COLOURS.get(n, (0, 0, 0)) for n in range(8)])[mask]
        noisy = picture + rng.integers(-20, 20, picture.shape)
        Image.fromarray(noisy.astype(np.uint8)).save(folder / f"images/{number}.bmp")
        mask[:3] = 255
        Image.fromarray(mask).save(folder / f"masks/{number}.png")
    return folder


@pytest.fixture
def sets(tmp_path):
    return write_scenes(tmp_path / "train", 6, 0), write_scenes(tmp_path / "val", 3, 1)


class MeanColours(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(3, 3, 8, stride=8)
        self.mix.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 8, 8) / 64

    def forward_maps(self, images):
        return self(images), [self.mix(images)]

    def forward(self, images):
        return self.mix(images).mean((2, 3))


@pytest.fixture
def score(sets, tmp_path):
    torch.save(MeanColours().state_dict(), tmp_path / "w.pth")
    return lambda **options: mocofast.evaluate(
        tmp_path / "w.pth", *sets, "segment", backbone=MeanColours(), **options
    )


def test_features_that_show_the_class_give_nearly_every_pixel(score, monkeypatch):
    found = score()
    assert found["miou"] > 93 and list(found["per_class"]) == ["0", "3", "7"]
    assert (found["images"], found["train_images"]) == (3, 6)
    monkeypatch.setattr(segmentation, "_SCORES_AT_ONCE", 1)
    assert score() == found
    monkeypatch.setattr(segmentation, "_BYTES_OF_FEATURES", 6 * 20 * 3 * 4)
    assert score(image_size=128)["miou"] > 93


def test_the_figures_are_those_of_a_confusion_matrix(score, sets, monkeypatch):
    rng, guesses = np.random.default_rng(0), []
    mask = np.array(Image.open(file := sets[1] / "masks/0.png"))
    mask[20:30] = 9  # A class that the probe has never seen.
    Image.fromarray(mask).save(file)

    def guess(_, picture):
        guesses.append(rng.choice(list(COLOURS), picture.shape[:2], p=[0.6, 0.3, 0.1]))
        return torch.from_numpy(guesses[-1])

    monkeypatch.setattr(segmentation.SegmentationProbe, "predict", guess)
    found, confusion = score(), np.zeros((256, 256))
    for number, guessed in enumerate(guesses):
        np.add.at(confusion, (np.array(Image.open(sets[1] / f"masks/{number}.png")), guessed), 1)
    confusion, classes = confusion[:255, :255], [0, 3, 7, 9]
    unions = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    ious = 100 * confusion.diagonal()[classes] / unions[classes]
    assert list(found["per_class"].values()) == pytest.approx(ious)
    assert found["miou"] == pytest.approx(ious.mean())
    assert found["pixel_accuracy"] == pytest.approx(100 * confusion.trace() / confusion.sum())


def with_palette(mask, colours=None):
    mask = Image.fromarray(np.array(mask), "P")
    mask.putpalette(colours or np.random.default_rng(0).bytes(768))
    return mask


@pytest.mark.parametrize(
    "resaved",
    [
        lambda mask, file: with_palette(mask).save(file),
        lambda mask, file: mask.convert("RGB").save(file),
        lambda mask, file: mask.convert("RGBA").save(file.with_suffix(".PNG")),
        lambda mask, file: Image.fromarray(np.array(mask).astype(np.uint16)).save(file),
        lambda mask, file: mask.convert("F").save(file.with_suffix(".tif")),
    ],
    ids=["palette", "rgb", "rgba", "16 bits", "float"],
)
def test_a_mask_in_another_form_gives_the_same(score, sets, resaved):
    wanted = score()
    for file in [file for folder in sets for file in folder.glob("masks/*")]:
        mask = Image.open(file).copy()
        file.unlink()
        resaved(mask, file)
    (sets[0] / "masks/.DS_Store").write_bytes(b"")
    assert score() == wanted


def two_palettes(file):
    with_palette(Image.open(other := file.with_stem("0"))).save(other)
    with_palette(Image.open(file), bytes(range(256)) * 3).save(file)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, r"images/2\.bmp has no mask"),
        (lambda f: shutil.copy(f, f.with_suffix(".tif")), r"several masks, 2\.png and 2\.tif"),
        (lambda f: Image.open(f).resize((48, 32)).save(f), r"2\.png has 48 x 32 .* 96 x 64"),
        (lambda f: Image.open(f).save(f, "JPEG"), r"2\.png is no usable mask: its lossy"),
        (lambda f: with_palette(Image.open(f)).convert("RGB").save(f), "it holds colours"),
        (lambda f: f.write_bytes(f.read_bytes()[:80]), r"2\.png .* cannot be read"),
        (two_palettes, r"2\.png has another colour for index 0 than .*0\.png"),
        (lambda f: shutil.rmtree(f.parent), "must hold `images/` and `masks/`"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named(score, sets, spoil, cause):
    spoil(sets[1] / "masks/2.png")
    with pytest.raises(mocofast.UsageError, match=cause):
        score()


def test_the_two_sets_must_share_a_palette(score, sets):
    for folder, colours in zip(sets, (None, bytes(range(256)) * 3), strict=True):
        with_palette(Image.open(file := folder / "masks/0.png"), colours).save(file)
    with pytest.raises(mocofast.UsageError, match=r"val/masks/0\.png has another colour"):
        score()


@pytest.mark.parametrize("place", [0, 1], ids=["train", "val"])
def test_masks_of_0_and_255_are_refused_as_ambiguous(score, sets, place):
    for file in sets[place].glob("masks/*"):
        Image.open(file).point(lambda number: 255 * (number > 0)).save(file)
    with pytest.raises(mocofast.UsageError, match="must hold 0 and 1"):
        score()


def test_the_probe_learns_from_no_validation_image_and_no_damaged_one(score, sets):
    for name in "images/0.bmp", "masks/0.png":
        shutil.copy(sets[1] / name, sets[0] / name)
    (sets[0] / "images/1.bmp").write_bytes(b"BM")
    assert score()["train_images"] == 4


@pytest.mark.parametrize("kind", ["resnet", "timm", "timm's vit", "dinov2"])
def test_each_kind_of_backbone_is_scored_and_drawn(kind, sets, trained, tmp_path):
    weights, options = tmp_path / "w.pth", []
    if kind == "dinov2":
        from tests.engine.weights.test_transformers import saved_classifier

        weights = saved_classifier("dinov2", tmp_path / "dinov2")
    elif kind == "resnet":
        weights = trained
    else:
        name = "test_vit" if "vit" in kind else "test_convnext"
        torch.save(timm.create_model(name, num_classes=0).state_dict(), weights)
        options = ["--arch", f"timm/{name}"]
    command = "eval", "segment", weights, "--train", sets[0], "--val", sets[1], *options
    found = cli(*command, "--out", tmp_path / "sheet.png")
    assert found["pixel_accuracy"] > 60  # Chance is a third.
    sheet = np.array(Image.open(tmp_path / "sheet.png"))
    mask, prediction = (sheet[60:180, left : left + 256] for left in (268, 530))
    assert len(np.unique(mask.reshape(-1, 3), axis=0)) == 3
    assert (mask == prediction).all(2).mean() > 0.5
    assert main([*map(str, command), "--out", str(sets[1] / "masks/0.png"), "--overwrite"]) == 2
