"""The input and output types of the fused BatchNorm layer, and its reference implementation."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm.general import grouped_batch_norm
from mocofast.kernels.batch_norm.peers import Peers

EPSILON = 1e-5


class Branch(NamedTuple):
    """One BatchNorm's inputs: a convolution's output `[N, C, H, W]`, and BN's weight and bias."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Activation(NamedTuple):
    """A layer's output given twice: `main` for the next convolution, `skip` for the next shortcut.

    Both hold the same values. The backward kernel then gets their two gradients separately and adds
    them as it reads, which saves the pass over memory in which autograd would add them.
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
