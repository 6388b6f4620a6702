"""The input that a backbone expects: its normalisation, resolution, value range and channels.

Every file of weights that mocofast writes records these settings.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from mocofast.engine.config import AnyConfig, flatten

ENTRY = "mocofast"
KEYS = "augment.mean", "augment.std", "data.image_size", "data.value_range", "data.channels"
TIFF_KEY = "data.tiff_channels"


def input_settings(config: AnyConfig) -> dict[str, Any]:
    values = flatten(asdict(config))
    for key in ("augment.mean", "augment.std"):  # One entry may stand for all channels.
        values[key] *= config.data.channels // len(values[key])
    # Only its unusual value is written, since it means nothing to most users of the file.
    unusual = [TIFF_KEY] if config.data.first_channel else []
    return {key: values[key] for key in (*KEYS, *unusual)}


def with_input_settings(state: Mapping[str, Tensor], config: AnyConfig) -> dict[str, Tensor]:
    """Return a copy of the state dict that also records the config's input settings.

    They go in its `_metadata`, which torch saves with a state dict, and which a strict load
    accepts.
    """
    described = OrderedDict(state)
    vars(described)["_metadata"] = getattr(state, "_metadata", {}) | {ENTRY: input_settings(config)}
    return described
