"""Exporting a ResNet to Detectron2: its renamed weights, and a config that matches them."""

import pickle
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor

from mocofast.base.marks import marked_file
from mocofast.engine.config import Config
from mocofast.engine.models.resnet import ARCHITECTURES
from mocofast.engine.weights.detectron2_layout import their_name
from mocofast.engine.weights.input_settings import ENTRY, input_settings
from mocofast.engine.weights.pretrained import Pretrained, with_prefix_removed


def write_detectron2(pretrained: Pretrained, path: Path, final: Path) -> Callable[[Tensor], Tensor]:
    weights = with_prefix_removed(pretrained.weights(), "backbone.")
    content = {
        "model": {their_name(name): tensor.float().numpy() for name, tensor in weights.items()},
        "matching_heuristics": True,
        "__author__": "mocofast",
        ENTRY: input_settings(pretrained.config),
    }
    with marked_file(path, "weights", "pickle") as file:
        _PortablePickler(file, protocol=4).dump(content)
    with marked_file(path.with_suffix(".yaml"), "settings", "yaml") as file:
        yaml.safe_dump(_settings(pretrained.config, final), file, encoding="utf-8", sort_keys=False)
    saved = pickle.loads(path.read_bytes())["model"]
    return partial(_features, {name: torch.from_numpy(array) for name, array in saved.items()})


class _PortablePickler(pickle.Pickler):
    """A pickler that stores NumPy arrays in a form that NumPy 1 can also load.

    NumPy 2 pickles an array through `numpy._core`, which the older NumPy of Detectron2 lacks.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))


def _settings(config: Config, weights: Path) -> dict[str, Any]:
    arch, channels = str(config.model.resnet), config.data.channels
    block, _, width, _ = ARCHITECTURES[arch]
    return {
        "MODEL": {
            "WEIGHTS": str(weights),
            "PIXEL_MEAN": [round(255 * value, 4) for value in config.normalisation[0]],
            "PIXEL_STD": [round(255 * value, 4) for value in config.normalisation[1]],
            "BACKBONE": {"FREEZE_AT": 0},
            "RESNETS": {
                "DEPTH": int(arch.removeprefix("resnet").partition("x")[0]),
                "STRIDE_IN_1X1": False,
                "NORM": "SyncBN",
                "STEM_OUT_CHANNELS": 64 * width,
                "WIDTH_PER_GROUP": 64 * width,
                "RES2_OUT_CHANNELS": 64 * width * block.expansion,
            },
        },
        # Detectron2 reads images with Pillow, and so cannot read other numbers of channels. A
        # format that Pillow lacks makes it stop at once, whereas with none it would read BGR.
        "INPUT": {"FORMAT": {1: "L", 3: "RGB"}.get(channels, f"{channels} bands")},
        "TEST": {"PRECISE_BN": {"ENABLED": True}},
    }


def _features(weights: dict[str, Tensor], images: Tensor) -> Tensor:
    """Return the pooled features that a ResNet with these Detectron2-named `weights` computes.

    This reimplements Detectron2's network, so that an export can be checked without that library.
    """

    def conv(x: Tensor, name: str, stride: int) -> Tensor:
        kernel = weights[f"{name}.weight"]
        mean, variance = weights[f"{name}.norm.running_mean"], weights[f"{name}.norm.running_var"]
        scale, shift = weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(x, mean, variance, scale, shift)

    x = F.max_pool2d(conv(images, "stem.conv1", 2).relu(), 3, 2, 1)
    for stage in range(2, 6):
        names = (f"res{stage}.{number}" for number in count())
        for block in takewhile(lambda name: f"{name}.conv1.weight" in weights, names):
            stride = 2 if stage > 2 and block.endswith(".0") else 1
            strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
            y = x
            for number, step in enumerate(strides, start=1):
                y = conv(y.relu(), f"{block}.conv{number}", step)
            projected = f"{block}.shortcut.weight" in weights
            x = (y + (conv(x, f"{block}.shortcut", stride) if projected else x)).relu()
    return x.mean((2, 3))
