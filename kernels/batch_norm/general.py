"""Grouped BatchNorm alone, in torch: for any layer, and for groups that span the ranks."""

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
    """On `[N, C, ...]`. Also returns each group's mean and unbiased variance, `[groups, 2, C]`."""
    if peers or torch.compiler.is_compiling():
        y, moments = spelled_out(x, weight, bias, groups, epsilon, peers)
        return y.to(x.dtype), moments
    outputs, of_groups = [], []
    wide = torch.promote_types(x.dtype, torch.float32)
    for group in x.chunk(groups) if groups > 1 else [x]:  # One group needs no copies.
        # With momentum 1, the "running" statistics are this group's own.
        mean, variance = (torch.zeros(x.shape[1], dtype=wide, device=x.device) for _ in range(2))
        outputs.append(F.batch_norm(group, mean, variance, weight, bias, True, 1.0, epsilon))
        of_groups.append(torch.stack([mean, variance]))
    return torch.cat(outputs) if groups > 1 else outputs[0], torch.stack(of_groups)


def spelled_out(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
    peers: Peers | None = None,
) -> tuple[Tensor, Tensor]:
    """As arithmetic in fp32, which `torch.compile` fuses."""
    pixels = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    rows = pixels.reshape(groups, -1, x.shape[1])
    variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
    count = rows.shape[1]
    if peers:
        variance, mean = _over_ranks(variance, mean, peers)
        count *= peers.size
    scale = (variance + epsilon).rsqrt()
    if weight is None or bias is None:
        y = (rows - mean) * scale
    else:
        y = (rows - mean) * (scale * weight) + bias
    moments = torch.cat([mean, variance * count / (count - 1)], dim=1).detach()
    return y.view(pixels.shape).movedim(-1, 1), moments


@torch.compiler.disable
def _over_ranks(variance: Tensor, mean: Tensor, peers: Peers) -> tuple[Tensor, Tensor]:
    """In float64, so that one exchange is enough although the two squares nearly cancel."""
    own = torch.stack([mean.double(), variance.double() + mean.double().square()])
    common_mean, mean_square = _MeanOverRanks.apply(own, peers)
    return (mean_square - common_mean.square()).to(mean.dtype), common_mean.to(mean.dtype)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.mean(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.mean(grad), None
