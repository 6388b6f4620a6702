"""How images must be prepared for a backbone. Every file of weights that we write says so."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from mocofast.engine.config import AnyConfig, flatten

ENTRY = "mocofast"
KEYS = "augment.mean", "augment.std", "data.image_size", "data.value_range", "data.channels"


def input_settings(config: AnyConfig) -> dict[str, Any]:
    values = flatten(asdict(config))
    for key in ("augment.mean", "augment.std"):  # One entry may stand for all channels.
        values[key] *= config.data.channels // len(values[key])
    return {key: values[key] for key in KEYS}


def with_input_settings(state: Mapping[str, Tensor], config: AnyConfig) -> dict[str, Tensor]:
    """In `_metadata`, which torch saves with a state dict, and where a strict load allows it."""
    described = OrderedDict(state)
    vars(described)["_metadata"] = getattr(state, "_metadata", {}) | {ENTRY: input_settings(config)}
    return described
