"""The BatchNorm layer as arithmetic that `torch.compile` fuses: a rival that the tuner tries."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.general import spelled_out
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
