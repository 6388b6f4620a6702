"""A backbone's output for one fixed input, used as a fingerprint of what the backbone computes.

Two modules can have the same tensors and yet differ in an activation or a stride. A module can also
give different features in each pass. docs/formats.md describes the output that is stored.
"""

import math

import torch
from torch import Tensor, nn

from mocofast.engine.config import Config

# In fp32, another CPU's order of summation moves an output by about 1e-6 of its norm.
_TOLERANCE = 1e-3
_MODULUS = 1009


def _fixed_input(config: Config, images: int) -> Tensor:
    """Return a fixed batch of noise images, with values from -2 to 2.

    Checkpoints store a backbone's output for these exact values, so they must never change.
    """
    shape = images, config.data.channels, config.data.image_size, config.data.image_size
    places = torch.arange(math.prod(shape), device="cpu") % _MODULUS
    return ((places * places % _MODULUS).float() / 252 - 2).view(shape)


def fixed_output(backbone: nn.Module, config: Config, images: int = 2) -> Tensor:
    """Return the backbone's features for a fixed batch of noise images.

    The backbone must be on the CPU and in eval mode. It runs in full fp32, whatever autocast or
    matmul precision the caller has set.
    """
    # oneDNN is turned off, since it would follow `torch.set_float32_matmul_precision`.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), without_onednn:
        output: Tensor = backbone(_fixed_input(config, images))
    return output.clone(memory_format=torch.contiguous_format)


def outputs_agree(first: Tensor, second: Tensor) -> bool:
    """Return whether two outputs differ only by rounding. Non-finite values count as 0."""
    if first.shape != second.shape:
        return False
    first, second = (each.detach().double().nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).norm() <= _TOLERANCE * first.norm())
