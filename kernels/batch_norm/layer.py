"""Grouped BatchNorm fused with what follows it in a ResNet: shortcut, ReLU and max-pool."""

from typing import Any

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.backward import input_grad, sum_grads
from mocofast.kernels.batch_norm.by_group import TorchBatchNormRelu
from mocofast.kernels.batch_norm.forward import group_moments, normalize
from mocofast.kernels.batch_norm.pool import normalize_and_pool, unpool
from mocofast.kernels.batch_norm.reference import (
    Activation,
    Branch,
    batch_norm_relu_reference,
    max_pool,
)


def batch_norm_relu(
    branch: Branch,
    group_size: int,
    shortcut: Branch | Tensor | None = None,
    pool: bool = False,
    *,
    in_triton: bool,
) -> tuple[Activation, list[Tensor]]:
    """`relu(bn(branch) + shortcut)`, or with `pool` the stem's `max_pool(relu(bn(branch)))`.

    Statistics are taken over each `group_size` consecutive samples. A shortcut that is a `Branch`
    is normalised too. Also returns the mean and unbiased variance `[groups, 2, C]` of each branch.
    """
    other = shortcut if isinstance(shortcut, Branch) else (shortcut, None, None)
    groups = len(branch.x) // group_size
    if in_triton:
        main, skip, *moments = _TritonBatchNormRelu.apply(
            *branch, *other, groups, pool, torch.is_grad_enabled()
        )
    elif groups > 1 and branch.x.shape[2:] != (1, 1):
        # At 1 x 1 there is nothing to gain, and torch's rounding depends on unused strides.
        y, *moments = TorchBatchNormRelu.apply(*branch, *other, group_size)
        main = skip = max_pool(y) if pool else y
    else:
        return batch_norm_relu_reference(branch, group_size, shortcut, pool)
    return Activation(main, skip), [each for each in moments if each is not None]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _TritonBatchNormRelu(torch.autograd.Function):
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
        groups: int,
        pool: bool,
        training: bool,
    ) -> tuple[Tensor | None, ...]:
        x = _channels_last(x)
        moments, other_moments = group_moments(x, groups), None
        if other is not None:
            other = _channels_last(other)
            if other_weight is not None:
                other_moments = group_moments(other, groups)
        if pool:
            y, gate = normalize_and_pool(x, moments, weight, bias, training)
        else:
            y, gate = normalize(
                x, moments, weight, bias, other, other_moments, other_weight, other_bias, training
            )
        if training:
            ctx.pool, ctx.has_shortcut = pool, other is not None
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(m for m in (moments, other_moments) if m is not None))
            projected = () if other_weight is None else (other, other_moments, other_weight)
            ctx.save_for_backward(gate, x, moments, weight, *projected)
        return y, y.detach(), moments, other_moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gate, x, moments, weight, *projected = ctx.saved_tensors
        # One gradient comes from each of the two consumers, unless it was not used.
        arrived = [_channels_last(each) for each in grads[:2] if each is not None]
        grad = arrived[0]
        second_grad = arrived[1] if len(arrived) == 2 else None
        if ctx.pool:
            grad = unpool(grad, second_grad, winners=gate, like=x)
            second_grad = gate = None

        # A shortcut needs the gated gradient in memory; otherwise gating twice is cheaper.
        keep_gated = ctx.has_shortcut or second_grad is not None
        sums, gated = sum_grads(grad, second_grad, gate, x, moments, keep_gated)
        if keep_gated:
            grad, gate = gated, None
        weight_grad, bias_grad = sums.sum(0)
        branch_grads = input_grad(grad, gate, x, moments, weight, sums), weight_grad, bias_grad

        other_grads: tuple[Tensor | None, ...] = (grad if ctx.has_shortcut else None, None, None)
        if projected:
            x, moments, weight = projected
            sums, _ = sum_grads(grad, None, None, x, moments, keep_gated=False)
            weight_grad, bias_grad = sums.sum(0)
            other_grads = input_grad(grad, None, x, moments, weight, sums), weight_grad, bias_grad
        return *branch_grads, *other_grads, None, None, None
