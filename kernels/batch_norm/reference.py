"""What the BatchNorm layer takes and gives, and its reference implementation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-5


class Branch(NamedTuple):
    """A convolution's output `[N, C, H, W]`, with the scale and shift of its BatchNorm."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Activation(NamedTuple):
    """A result under two names: for the next convolution, and for the next shortcut.

    The backward kernel then gets both gradients and adds them as it reads,
    which saves autograd's own pass over memory.
    """

    main: Tensor
    skip: Tensor


def batch_norm_relu_reference(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None = None, pool: bool = False
) -> tuple[Activation, list[Tensor]]:
    y, moments = _grouped_batch_norm(branch, group_size)
    all_moments = [moments]
    if isinstance(shortcut, Branch):
        shortcut, moments = _grouped_batch_norm(shortcut, group_size)
        all_moments.append(moments)
    if shortcut is not None:
        y += shortcut
    y = y.relu_()
    if pool:
        y = max_pool(y)
    return Activation(y, y), all_moments


def max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)


def _grouped_batch_norm(branch: Branch, group_size: int) -> tuple[Tensor, Tensor]:
    x, weight, bias = branch
    groups = x.split(group_size) if len(x) > group_size else [x]  # One group needs no copies.
    outputs, moments = [], []
    for group in groups:
        # With momentum 1, the "running" statistics are this group's own.
        mean, variance = weight.new_zeros(len(weight)), weight.new_zeros(len(weight))
        outputs.append(
            F.batch_norm(group, mean, variance, weight, bias, True, momentum=1.0, eps=EPSILON)
        )
        moments.append(torch.stack([mean, variance]))
    y = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return y, torch.stack(moments)
