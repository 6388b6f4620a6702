"""Writing weights to a safetensors file, with their input settings and mocofast's output mark."""

import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mocofast.base.marks import blank_mark, marked_file
from mocofast.engine.config import Config
from mocofast.engine.weights.input_settings import ENTRY, input_settings


def write_safetensors(weights: dict[str, Tensor], config: Config, path: Path) -> None:
    """Write `weights` to a safetensors file, with the config's input settings in its metadata.

    The library's `save_file` is avoided, because only the owner can read the file that it creates.
    Each tensor is copied, since the format does not allow tensors to share memory.
    """
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}
    settings = json.dumps(input_settings(config))
    content = save(apart, {"format": "pt", ENTRY: settings, "mark": blank_mark("weights")})
    with marked_file(path, "weights", "placed") as file:
        file.write(content)
