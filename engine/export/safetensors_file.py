"""A safetensors file with our mark, and with the settings of its input."""

import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mocofast.base.marks import blank_mark, marked_file
from mocofast.engine.config import Config
from mocofast.engine.weights.input_settings import ENTRY, input_settings


def write_safetensors(weights: dict[str, Tensor], config: Config, path: Path) -> None:
    """Not by `save_file`, which lets only the owner read. The format has no shared tensors."""
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}
    settings = json.dumps(input_settings(config))
    content = save(apart, {"format": "pt", ENTRY: settings, "mark": blank_mark("weights")})
    with marked_file(path, "weights", "placed") as file:
        file.write(content)
