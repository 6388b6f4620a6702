"""BatchNorm over groups of samples in plain torch, with no ReLU or shortcut fused in.

It works for any BatchNorm layer, and also for BN groups that span several ranks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm.peers import Peers


def grouped_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
    peers: Peers | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply BatchNorm to `x` `[N, C, ...]`, separately in `groups` equal parts of the batch.

    Return the output, and each BN group's mean and unbiased variance `[groups, 2, C]`. With
    `peers`, the statistics also cover the matching parts on the other ranks.
    """
    if peers:
        return _synchronised(x, weight, bias, groups, epsilon, peers)
    if torch.compiler.is_compiling():
        y, moments = spelled_out(x, weight, bias, groups, epsilon)
        return y.to(x.dtype), moments
    outputs, of_groups = [], []
    wide = torch.promote_types(x.dtype, torch.float32)
    for group in x.chunk(groups) if groups > 1 else [x]:  # A single BN group needs no copies.
        # With momentum 1, the "running" statistics become this BN group's own.
        mean, variance = (torch.zeros(x.shape[1], dtype=wide, device=x.device) for _ in range(2))
        outputs.append(F.batch_norm(group, mean, variance, weight, bias, True, 1.0, epsilon))
        of_groups.append(torch.stack([mean, variance]))
    return torch.cat(outputs) if groups > 1 else outputs[0], torch.stack(of_groups)


def spelled_out(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Compute grouped BatchNorm as elementary tensor arithmetic, which `torch.compile` can fuse.

    Return the output in at least fp32, and each BN group's mean and unbiased variance.
    """
    pixels = widened(x.movedim(1, -1))
    rows = pixels.reshape(groups, -1, x.shape[1])
    variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
    y = _normalized(rows, mean, (variance + epsilon).rsqrt(), weight, bias)
    return y.view(pixels.shape).movedim(-1, 1), _moments(mean, variance, rows.shape[1])


def _synchronised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float, peers: Peers
) -> tuple[Tensor, Tensor]:
    pixels = x.movedim(1, -1)
    rows = pixels.reshape(groups, -1, x.shape[1])
    variance, mean = torch.var_mean(widened(rows.detach()), dim=1, correction=0, keepdim=True)
    # The variance is E[x^2] - E[x]^2, which needs only one exchange between the ranks. The two
    # terms nearly cancel, so they are computed in float64.
    own = torch.stack([mean.double(), variance.double() + mean.double().square()])
    common_mean, mean_square = peers.mean(own).unbind()
    variance, mean = (mean_square - common_mean.square()).to(mean.dtype), common_mean.to(mean.dtype)
    y = _NormalizeOverRanks.apply(rows, mean, (variance + epsilon).rsqrt(), weight, bias, peers)
    return y.view(pixels.shape).movedim(-1, 1), _moments(mean, variance, rows.shape[1] * peers.size)


class _NormalizeOverRanks(torch.autograd.Function):
    """The autograd function that applies BatchNorm with statistics shared by several ranks.

    It saves its input in the original dtype, where autograd would keep two copies in fp32. With n =
    (x - mean) rstd, and E the mean over a BN group's rows on all ranks, the gradient is

        dx = (dy - E[dy] - n E[dy n]) rstd weight

    which includes the part that flows through the mean and the variance.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        mean: Tensor,
        rstd: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        peers: Peers,
    ) -> Tensor:
        ctx.save_for_backward(rows, mean, rstd, weight)
        ctx.peers = peers
        return _normalized(widened(rows), mean, rstd, weight, bias).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, mean, rstd, weight = ctx.saved_tensors
        dy, normal = widened(grad), (widened(rows) - mean) * rstd
        sums = torch.stack([dy.sum(1, keepdim=True), (dy * normal).sum(1, keepdim=True)])
        mean_dy, mean_product = ctx.peers.mean(sums / rows.shape[1]).unbind()
        scale = rstd if weight is None else rstd * weight
        dx = ((dy - mean_dy - normal * mean_product) * scale).to(rows.dtype)
        grad_bias, grad_weight = (None, None) if weight is None else sums.sum((1, 2)).unbind()
        return dx, None, None, grad_weight, grad_bias, None


def widened(x: Tensor) -> Tensor:
    """Return `x` cast to fp32, or as it is if it is already fp32 or float64.

    Sums are taken in at least fp32, as they are on tensor cores.
    """
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalized(
    rows: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    if weight is None or bias is None:
        return (rows - mean) * rstd
    return (rows - mean) * (rstd * weight) + bias


def _moments(mean: Tensor, variance: Tensor, count: int) -> Tensor:
    return torch.cat([mean, variance * count / (count - 1)], dim=1).detach()
