"""A `torch.compile` version of the fused BatchNorm layer, as an alternative for the tuner."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.general import spelled_out
from mocofast.kernels.batch_norm.reference import EPSILON, Activation, Branch, max_pool

# Each shape and form of layer needs its own compiled variant, and torch's own limit is only 8.
_MOST_VARIANTS = 256


def compiled_batch_norm_relu(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None = None, pool: bool = False
) -> tuple[Activation, list[Tensor]]:
    """Run grouped BatchNorm, the shortcut, the ReLU and the optional pool through `torch.compile`.

    Return the activation and each BatchNorm's mean and variance, as `batch_norm_relu` does. Layers
    are compiled one by one, since a whole compiled network would deliver all its gradients only at
    the end of the backward pass.
    """
    with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
        y, moments = _compiled()(branch, group_size, shortcut, pool)
    return Activation(y, y), moments


@cache
def _compiled() -> Callable[..., tuple[Tensor, list[Tensor]]]:
    return torch.compile(_layer, fullgraph=True, dynamic=False)


def _layer(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None, pool: bool
) -> tuple[Tensor, list[Tensor]]:
    groups = len(branch.x) // group_size
    y, moments = spelled_out(*branch, groups, EPSILON)
    all_moments = [moments]
    if isinstance(shortcut, Branch):
        shortcut, moments = spelled_out(*shortcut, groups, EPSILON)
        all_moments.append(moments)
    if shortcut is not None:
        y = y + shortcut
    y = y.relu()
    return (max_pool(y) if pool else y).to(branch.x.dtype), all_moments
