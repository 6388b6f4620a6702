"""What the BatchNorm layer takes and gives, and its reference implementation."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm.general import grouped_batch_norm
from mocofast.kernels.batch_norm.peers import Peers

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
    branch: Branch,
    group_size: int,
    shortcut: Branch | Tensor | None = None,
    pool: bool = False,
    peers: Peers | None = None,
) -> tuple[Activation, list[Tensor]]:
    groups = len(branch.x) // group_size
    y, moments = grouped_batch_norm(*branch, groups, EPSILON, peers)
    all_moments = [moments]
    if isinstance(shortcut, Branch):
        shortcut, moments = grouped_batch_norm(*shortcut, groups, EPSILON, peers)
        all_moments.append(moments)
    if shortcut is not None:
        y += shortcut
    y = y.relu_()
    if pool:
        y = max_pool(y)
    return Activation(y, y), all_moments


def max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
