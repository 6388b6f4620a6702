"""A backbone's output for one fixed input, which shows what the names of its tensors cannot.

Two modules can have the same tensors and yet differ in an activation or a stride. And a module
can give other features in each pass. docs/formats.md describes the output that is stored.
"""

import math

import torch
from torch import Tensor, nn

from mocofast.engine.config import Config

# In fp32, another CPU's order of summation moves an output by about 1e-6 of its norm.
_TOLERANCE = 1e-3
_MODULUS = 1009


def _fixed_input(config: Config, images: int) -> Tensor:
    """Return images of noise from -2 to 2. Checkpoints depend on these very values."""
    shape = images, config.data.channels, config.data.image_size, config.data.image_size
    places = torch.arange(math.prod(shape), device="cpu") % _MODULUS
    return ((places * places % _MODULUS).float() / 252 - 2).view(shape)


def fixed_output(backbone: nn.Module, config: Config, images: int = 2) -> Tensor:
    """Run a backbone that is on the CPU and in eval mode, in full fp32 whatever the caller set."""
    # oneDNN would follow `torch.set_float32_matmul_precision`.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), without_onednn:
        output: Tensor = backbone(_fixed_input(config, images))
    return output.clone(memory_format=torch.contiguous_format)


def outputs_agree(first: Tensor, second: Tensor) -> bool:
    """Whether the two differ only by rounding. Values that are not finite count as 0."""
    if first.shape != second.shape:
        return False
    first, second = (each.detach().double().nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).norm() <= _TOLERANCE * first.norm())
