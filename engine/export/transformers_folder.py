"""Exporting a model as a folder that transformers' `AutoModel` and `AutoImageProcessor` load."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.base.marks import marked_file
from mocofast.engine.config import Config
from mocofast.engine.export.safetensors_file import write_safetensors
from mocofast.engine.models.transformers_model import TransformersBackbone, library
from mocofast.engine.weights.hub import DESCRIPTION, PREPROCESSING, WEIGHTS
from mocofast.engine.weights.input_settings import ENTRY, input_settings
from mocofast.engine.weights.pretrained import Pretrained
from mocofast.engine.weights.transformers_folder import quiet_transformers

_BILINEAR = 2  # The value of Pillow's `Image.Resampling.BILINEAR`.


def write_transformers(pretrained: Pretrained, folder: Path, _: Path) -> Callable[[Tensor], Tensor]:
    """Write the backbone to `folder` in transformers' format, and return it as loaded from there.

    transformers saves the model first, since it knows the tensor names that its files use. Those
    files are then written again with mocofast's mark.
    """
    config, backbone = pretrained.config, pretrained.backbone()
    assert isinstance(backbone, TransformersBackbone)
    steps = _steps(config) | (_bgr_steps(config) if backbone.takes_bgr else {})
    with TemporaryDirectory(dir=folder) as scratch, quiet_transformers():
        backbone.model.save_pretrained(scratch, max_shard_size="1000GB")
        write_safetensors(load_file(Path(scratch, WEIGHTS[0])), config, folder / WEIGHTS[0])
        described = json.loads(Path(scratch, DESCRIPTION).read_bytes())
    files = {DESCRIPTION: described | {ENTRY: input_settings(config)}, PREPROCESSING: steps}
    for name, content in files.items():
        with marked_file(folder / name, "settings", "json") as file:
            file.write(json.dumps(content, indent=2).encode())
    with quiet_transformers():
        model = library().AutoModel.from_pretrained(folder, use_kernels=False)
    return TransformersBackbone(model, config.model.arch).eval()


def _steps(config: Config) -> dict[str, Any]:
    """Return an image processor's config that resizes, crops and normalises as `eval` does."""
    size, (mean, std) = config.data.image_size, config.normalisation
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": config.data.channels == 3,
        "size": {"shortest_edge": round(size / config.data.centre_crop_share)},
        "resample": _BILINEAR,
        "do_center_crop": True,
        "crop_size": {"height": size, "width": size},
        "image_mean": mean,
        "image_std": std,
    }


def _bgr_steps(config: Config) -> dict[str, Any]:
    """Return the image processor's settings for a model that takes BGR images.

    Only MobileViT's processor reverses the channels, and it cannot normalise them. So this raises
    `UsageError` if the config normalises its images.
    """
    if config.normalisation != ((0, 0, 0), (1, 1, 1)):
        raise UsageError(
            "This model takes BGR images, and transformers has no processor that also applies "
            "this run's augment.mean and augment.std. Use --format onnx or state_dict."
        )
    return {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
