"""Grouped BatchNorm fused with what follows it in a ResNet: shortcut, ReLU and max-pool."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm.backward import input_grad, sum_grads
from mocofast.kernels.batch_norm.by_group import TorchBatchNormRelu
from mocofast.kernels.batch_norm.forward import group_moments, normalize
from mocofast.kernels.batch_norm.pool import normalize_and_pool, unpool
from mocofast.kernels.batch_norm.tiles import EPSILON
from mocofast.kernels.dispatch import uses_triton


class Branch(NamedTuple):
    """A convolution's output `[N, C, H, W]`, with the scale and shift of its BatchNorm."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Activation(NamedTuple):
    """A result under two names, one for each consumer.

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
    y = (y if shortcut is None else y.add_(shortcut)).relu_()
    if pool:
        y = F.max_pool2d(y, kernel_size=3, stride=2, padding=1)
    return Activation(y, y), all_moments


def _grouped_batch_norm(branch: Branch, group_size: int) -> tuple[Tensor, Tensor]:
    x, weight, bias = branch
    outputs, moments = [], []
    for group in x.split(group_size) if len(x) > group_size else [x]:
        # With momentum 1, the "running" statistics are this group's own.
        mean, variance = weight.new_zeros(len(weight)), weight.new_zeros(len(weight))
        outputs.append(F.batch_norm(group, mean, variance, weight, bias, True, 1.0, EPSILON))
        moments.append(torch.stack([mean, variance]))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0], torch.stack(moments)


def batch_norm_relu(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None = None, pool: bool = False
) -> tuple[Activation, list[Tensor]]:
    """`relu(bn(branch) + shortcut)`, or with `pool` the stem's `max_pool(relu(bn(branch)))`.

    Statistics are taken over each `group_size` consecutive samples. A shortcut that is a `Branch`
    is normalised too. Also returns the mean and unbiased variance `[groups, 2, C]` of each branch.
    """
    other = shortcut if isinstance(shortcut, Branch) else (shortcut, None, None)
    groups = len(branch.x) // group_size
    if uses_triton("batch_norm", branch.x):
        main, skip, *moments = _BatchNormRelu.apply(
            *branch, *other, groups, pool, torch.is_grad_enabled()
        )
    elif groups > 1 and branch.x.shape[2:] != (1, 1):
        # At 1 x 1 there is nothing to gain, and torch's rounding depends on unused strides.
        y, *moments = TorchBatchNormRelu.apply(*branch, *other, group_size)
        main = skip = F.max_pool2d(y, kernel_size=3, stride=2, padding=1) if pool else y
    else:
        return batch_norm_relu_reference(branch, group_size, shortcut, pool)
    return Activation(main, skip), [each for each in moments if each is not None]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _BatchNormRelu(torch.autograd.Function):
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
        grad, *rest = (_channels_last(each) for each in grads[:2] if each is not None)
        second = rest[0] if rest else None
        if ctx.pool:
            grad, second, gate = unpool(grad, second, gate, x), None, None

        # A shortcut needs the gated gradient in memory; otherwise gating twice is cheaper.
        keep = ctx.has_shortcut or second is not None
        sums, gated = sum_grads(grad, second, gate, x, moments, keep)
        if keep:
            grad, gate = gated, None
        branch_grads = input_grad(grad, gate, x, moments, weight, sums), *sums.sum(0)

        other_grads: tuple[Tensor | None, ...] = (grad if ctx.has_shortcut else None, None, None)
        if projected:
            x, moments, weight = projected
            sums, _ = sum_grads(grad, None, None, x, moments, False)
            other_grads = input_grad(grad, None, x, moments, weight, sums), *sums.sum(0)
        return *branch_grads, *other_grads, None, None, None
