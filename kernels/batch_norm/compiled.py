"""The BatchNorm layer as arithmetic that `torch.compile` fuses: a rival that the tuner tries."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON, Activation, Branch, max_pool

_MOST_VARIANTS = 256  # One for each shape and form of layer. torch's own limit is 8.


def compiled_batch_norm_relu(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None = None, pool: bool = False
) -> tuple[Activation, list[Tensor]]:
    """Layer by layer, since a compiled network would hand over all its gradients at the end."""
    with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
        y, moments = _compiled()(branch, group_size, shortcut, pool)
    return Activation(y, y), moments


@cache
def _compiled() -> Callable[..., tuple[Tensor, list[Tensor]]]:
    return torch.compile(_spelled_out, fullgraph=True, dynamic=False)


def _spelled_out(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None, pool: bool
) -> tuple[Tensor, list[Tensor]]:
    y, moments = _normalized(branch, group_size)
    all_moments = [moments]
    if isinstance(shortcut, Branch):
        shortcut, moments = _normalized(shortcut, group_size)
        all_moments.append(moments)
    if shortcut is not None:
        y = y + shortcut
    y = y.relu()
    return (max_pool(y) if pool else y).to(branch.x.dtype), all_moments


def _normalized(branch: Branch, group_size: int) -> tuple[Tensor, Tensor]:
    x, weight, bias = branch
    pixels = x.permute(0, 2, 3, 1).to(weight.dtype)
    rows = pixels.reshape(len(x) // group_size, -1, len(weight))
    variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
    y = (rows - mean) * ((variance + EPSILON).rsqrt() * weight) + bias
    unbiased = variance * rows.shape[1] / (rows.shape[1] - 1)
    return y.view(pixels.shape).permute(0, 3, 1, 2), torch.cat([mean, unbiased], dim=1).detach()
