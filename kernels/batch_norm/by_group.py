"""Grouped BatchNorm with its shortcut and ReLU, from torch's own operations.

It gives the same bits as the reference, which joins the groups' outputs with `torch.cat`. Here
the ReLU writes each group to its place, and a group is finished while it is still in the cache.
"""

from typing import Any

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON


class TorchBatchNormRelu(torch.autograd.Function):
    """`other` is the shortcut, if there is one. With a weight and a bias, it is normalised too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        other: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        group_size: int,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        groups = [slice(start, start + group_size) for start in range(0, len(x), group_size)]
        y = torch.empty_like(x)
        # For each group: mean and unbiased variance, then mean and 1 / standard deviation.
        statistics, other_statistics = weight.new_zeros(2, len(groups), 4, len(weight))
        for group, rows in enumerate(groups):
            total = _normalize(x[rows], weight, bias, statistics[group])
            if other is not None and other_weight is not None:
                total += _normalize(other[rows], other_weight, other_bias, other_statistics[group])
            elif other is not None:
                total += other[rows]
            torch.clamp_min(total, 0, out=y[rows])

        ctx.groups, ctx.has_identity = groups, other is not None and other_weight is None
        projection = () if other_weight is None else (other, other_weight, other_statistics)
        ctx.save_for_backward(y, x, weight, statistics, *projection)
        ctx.set_materialize_grads(False)
        moments = statistics[:, :2].clone()
        other_moments = other_statistics[:, :2].clone() if projection else None
        ctx.mark_non_differentiable(*(m for m in (moments, other_moments) if m is not None))
        return y, moments, other_moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        y, x, weight, statistics, *projection = ctx.saved_tensors
        branches = [_NormGradients(x, weight, statistics)]
        if projection:
            branches.append(_NormGradients(*projection))
        gated = torch.empty_like(y)
        # From the last group to the first, which is the order in which autograd sums.
        for group, rows in reversed(list(enumerate(ctx.groups))):
            # An identity shortcut needs all groups' gated gradient. Otherwise one place serves.
            target = gated[rows if ctx.has_identity else ctx.groups[0]]
            torch.ops.aten.threshold_backward(grad[rows], y[rows], 0, grad_input=target)
            for branch in branches:
                branch.add_group(group, rows, target)
        of_identity = gated if ctx.has_identity else None, None, None
        return *branches[0].results, *(branches[1].results if projection else of_identity), None


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, statistics: Tensor) -> Tensor:
    # With momentum 1, the "running" statistics are this group's own.
    mean, variance = statistics[:2]
    y, *for_backward = torch.native_batch_norm(x, weight, bias, mean, variance, True, 1.0, EPSILON)
    torch.stack(for_backward, out=statistics[2:])
    return y


class _NormGradients:
    """`results` are the gradients of one BatchNorm's input, weight and bias."""

    def __init__(self, x: Tensor, weight: Tensor, statistics: Tensor) -> None:
        self._x, self._weight, self._statistics = x, weight, statistics
        self.results = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(weight)

    def add_group(self, group: int, rows: slice, grad: Tensor) -> None:
        mean, rstd = self._statistics[group, 2:]
        x_grad, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
            grad, self._x[rows], self._weight, None, None, mean, rstd, True, EPSILON, [True] * 3
        )
        self.results[0][rows] = x_grad
        self.results[1].add_(weight_grad)
        self.results[2].add_(bias_grad)
