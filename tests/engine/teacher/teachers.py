"""Small teachers and runs for the tests of distillation."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import mocofast
from mocofast.data.index.cache import open_index
from tests.support import cli

PATCHES = f"import:{__name__}:Patches"
SIZE, WIDTH = 48, 12
SMALL = {
    "model.arch": "resnet8",
    "model.teacher": PATCHES,
    "model.teacher_size": SIZE,
    "data.image_size": 32,
    "data.workers": 0,
    "train.batch_size": 16,
    "moco.bn_group_size": 8,
    "train.epochs": 1,
    "train.precision": "fp32",
    "train.log_every": 1,
    "log.to": [],
}


class Patches(nn.Module):
    """It has 6 x 6 patches at 48 px, whose width differs from that of its pooled features."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.activation = activation
        self.patches, self.pooled = nn.Conv2d(3, 10, 8, stride=8), nn.Linear(10, WIDTH)

    def forward_maps(self, images):
        patches = self.activation(self.patches(images))
        return self.pooled(patches.mean((2, 3))), [patches]

    def forward(self, images):
        return self.forward_maps(images)[0]


def seeded(seed=0, **options):
    """With seed 0, it is the teacher that `PATCHES` names."""
    torch.manual_seed(seed)
    return Patches(**options)


def keys(images, out, changes=None):
    """Its cache lies beside the run, and so is the test's own."""
    places = {"data.path": images, "out": out, "model.teacher_cache": out.parent / "cache"}
    return {key: value for key, value in (SMALL | places | (changes or {})).items() if value != ""}


def words(images, out, changes=None, preset="distill"):
    flags = (f"--{key}={value}" for key, value in keys(images, out, changes).items())
    return ["pretrain", f"--preset={preset}", *flags]


def distil(images, out, changes=None, preset="distill", **given):
    if not given:
        return cli(*words(images, out, changes, preset))
    changes = ({"model.teacher": ""} if given.get("teacher") is not None else {}) | (changes or {})
    config = mocofast.Config.preset(preset).override(keys(images, out, changes))
    return vars(mocofast.pretrain(config, **given))


def targets(run):
    return np.load(run / "targets.npy")["features"][:-1]


def files_of(images):
    index = open_index(images)
    return [index.path(sample) for sample in range(len(index))]


@torch.no_grad()
def plain_features(
    teacher, files, size=SIZE, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
):
    """The oracle: Pillow resizes each central square, and the teacher runs on all at once."""
    pictures = []
    for image in (Image.open(file).convert("RGB") for file in files):
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        square = image.crop((left, top, left + side, top + side))
        pictures.append(np.asarray(square.resize((size, size), Image.Resampling.BICUBIC)))
    images = (torch.tensor(np.stack(pictures)) / 255 - torch.tensor(mean)) / torch.tensor(std)
    return teacher.eval()(images.permute(0, 3, 1, 2)).numpy()


def assert_features(found, wanted):
    """Each row is far nearer to its own than images are to each other. Two resizers round apart."""
    spread = np.linalg.norm(wanted - wanted.mean(0), axis=1).mean()
    assert np.linalg.norm(found - wanted, axis=1).max() < 0.03 * spread
