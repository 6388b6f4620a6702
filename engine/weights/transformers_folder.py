"""transformers' folders: `config.json`, the weights, and `preprocessor_config.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from mocofast.engine.config import Config
from mocofast.engine.models.transformers_model import (
    TransformersBackbone,
    arch_of,
    config_of,
    library,
)
from mocofast.engine.weights.hub import DESCRIPTION, PREPROCESSING
from mocofast.engine.weights.networks import Source
from mocofast.engine.weights.pretrained import Pretrained, is_counter
from mocofast.engine.weights.weight_files import named_tensors, read_weights, stated_settings
from mocofast.errors import UsageError


def is_transformers_folder(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        described = json.loads((folder / DESCRIPTION).read_bytes())
        return "model_type" in described and "architecture" not in described
    return False


def from_transformers_folder(source: Source) -> Pretrained:
    """transformers finds the backbone among the tensors, and converts its own older names."""
    folder = source.file.parent
    described = json.loads((folder / DESCRIPTION).read_bytes())
    arch, channels = arch_of(described), described.get("num_channels", 3)
    settings = _input_settings(folder, channels) | stated_settings(described)
    config = Config().override(settings | {"model.arch": arch, "data.channels": channels})

    theirs, state = (
        config_of(arch, channels),
        source.select(named_tensors(read_weights(source.file))),
    )
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        model, found = (
            library()
            .MODEL_MAPPING[type(theirs)]
            .from_pretrained(
                None,
                config=theirs,
                state_dict=state,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # They would be code from the hub.
            )
        )
    backbone = TransformersBackbone(model)
    unfilled = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if odd := sorted(name for name in unfilled & model.state_dict().keys() if not is_counter(name)):
        raise UsageError(
            f"{source} is not the model that its {DESCRIPTION} describes: {len(odd)} tensors are "
            f"missing or have another shape, such as {odd[0]}."
        )
    loaded = backbone.state_dict(prefix="query.backbone.")
    tensors = {name: tensor for name, tensor in loaded.items() if not is_counter(name)}
    return Pretrained(
        config, tensors, account=f"Took a {arch}'s {len(tensors)} tensors from {source}."
    )


def _input_settings(folder: Path, channels: int) -> dict[str, Any]:
    if not (file := folder / PREPROCESSING).exists():
        return {}
    try:
        steps = json.loads(file.read_bytes())
        size = (steps.get("do_center_crop") and steps.get("crop_size")) or steps.get("size") or 224
        mean, std = (steps.get(key) for key in ("image_mean", "image_std"))
        if not steps.get("do_normalize", True):
            mean, std = [0.0], [1.0]
        settings = {"data.image_size": min(size.values()) if isinstance(size, dict) else size}
        if mean and std and len(mean) in (1, channels):
            settings |= {"augment.mean": mean, "augment.std": std}
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{file} does not describe an image processor ({error!r}).") from error
    return settings


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would draw progress bars, and list a classifier that nobody wants."""
    logging = library().utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
