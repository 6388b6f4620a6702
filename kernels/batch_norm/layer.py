"""The layer that fuses grouped BatchNorm with a ResNet's shortcut, ReLU and max-pool.

`batch_norm_relu` is the entry point, and runs the Triton, C++ or reference implementation.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.backward import input_grad, sum_grads
from mocofast.kernels.batch_norm.cpu.layer import cpp_batch_norm_relu
from mocofast.kernels.batch_norm.forward import normalize, sum_moments
from mocofast.kernels.batch_norm.merge import merge_grads, merge_moments
from mocofast.kernels.batch_norm.peers import Peers, merge_ranks
from mocofast.kernels.batch_norm.pool import normalize_and_pool, unpool
from mocofast.kernels.batch_norm.reference import (
    EPSILON,
    Activation,
    Branch,
    batch_norm_relu_reference,
)
from mocofast.kernels.batch_norm.tiles import DEFAULT_TILES


def batch_norm_relu(
    branch: Branch,
    group_size: int,
    shortcut: Branch | Tensor | None = None,
    pool: bool = False,
    *,
    in_triton: bool,
    in_cpp: bool = False,
    tiles: str = DEFAULT_TILES,
    known_sums: Tensor | None = None,
    peers: Peers | None = None,
) -> tuple[Activation, list[Tensor]]:
    """Compute `relu(bn(branch) + shortcut)`, or the stem's `max_pool(relu(bn(branch)))` if `pool`.

    Return the activation, and a list of each BatchNorm's mean and unbiased variance
    `[groups, 2, C]`. Statistics are taken over each BN group of `group_size` consecutive samples. A
    shortcut that is a `Branch` goes through its own BatchNorm.

    If the kernel that wrote `branch.x` also summed it and its squares, passing those `known_sums`
    `[groups, splits, 2, C]` saves Triton a pass. With `peers`, each BN group also includes the
    samples at the same positions on the other ranks.
    """
    other = shortcut if isinstance(shortcut, Branch) else (shortcut, None, None)
    groups, training = len(branch.x) // group_size, torch.is_grad_enabled()
    setting = _Setting(groups, tiles, peers)
    if in_triton and pool:
        main, skip, *moments = _TritonStem.apply(*branch, setting, training)
    elif in_triton:
        main, skip, *moments = _TritonBatchNormRelu.apply(
            *branch, *other, known_sums, setting, training
        )
    elif in_cpp and not peers:
        return cpp_batch_norm_relu(branch, group_size, shortcut, pool)
    else:
        return batch_norm_relu_reference(branch, group_size, shortcut, pool, peers)
    return Activation(main, skip), [each for each in moments if each is not None]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Setting(NamedTuple):
    """The options of one Triton BatchNorm call: number of BN groups, tile shape and peer ranks.

    Its methods compute the per-group coefficients that the layer's second pass needs, forward and
    backward, and combine them across the peer ranks if there are any.
    """

    groups: int
    tiles: str
    peers: Peers | None

    def _rows(self, x: Tensor) -> int:
        return x.numel() // x.shape[1] // self.groups

    def statistics(
        self, x: Tensor, weight: Tensor, known_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        partial, origins = known_sums, None
        if partial is None:
            partial = sum_moments(x, self.groups, self.tiles)
            # The sums are relative to the first pixel of each BN group.
            origins = x[:: len(x) // self.groups, :, 0, 0]
        moments, scales = merge_moments(partial, origins, weight, self._rows(x))
        if self.peers:
            return merge_ranks(self.peers.gather(moments[None]), weight, self._rows(x), EPSILON)
        return moments, scales

    def merge_grads(self, partial: Tensor, scales: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.peers:
            # The sums are averaged over the ranks, because they are then divided by only this
            # rank's row count. Summing the ranks' parameter gradients later restores the total.
            partial = self.peers.mean(partial.sum(1, keepdim=True))
        return merge_grads(partial, scales, self._rows(x))


def _arrived(main_grad: Tensor | None, skip_grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of a layer's two outputs in channels-last layout, with any None last.

    An `Activation` has two consumers, the next convolution and the next shortcut. Each sends back a
    gradient, unless its output was not used. At least one gradient must be present.
    """
    grads = [_channels_last(each) for each in (main_grad, skip_grad) if each is not None]
    return grads[0], grads[1] if len(grads) == 2 else None


class _TritonBatchNormRelu(torch.autograd.Function):
    """The autograd function that computes `relu(bn(x) + other)` with the Triton kernels.

    `other` is the optional shortcut. Given `other_weight` and `other_bias`, it goes through its own
    BatchNorm first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        other: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        known_sums: Tensor | None,
        setting: _Setting,
        training: bool,
    ) -> tuple[Tensor | None, ...]:
        x = _channels_last(x)
        moments, scales = setting.statistics(x, weight, known_sums)
        other_moments = other_scales = None
        if other is not None:
            other = _channels_last(other)
            if other_weight is not None:
                other_moments, other_scales = setting.statistics(other, other_weight)
        shortcut = other, other_moments, other_scales, other_bias
        y, gate = normalize(x, moments, scales, bias, *shortcut, training, setting.tiles)
        if training:
            ctx.setting, ctx.tiles, ctx.has_shortcut = setting, setting.tiles, other is not None
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(m for m in (moments, other_moments) if m is not None))
            projected = () if other_weight is None else (other, other_moments, other_scales)
            ctx.save_for_backward(gate, x, moments, scales, *projected)
        return y, y.detach(), moments, other_moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gate, x, moments, scales, *projected = ctx.saved_tensors
        grad, second_grad = _arrived(*grads[:2])

        # The gated gradient is the gradient after the ReLU's mask. A shortcut needs it in memory,
        # and two gradients are added only once. Otherwise it is cheaper to apply the mask in both
        # passes.
        keep_gated = ctx.has_shortcut or second_grad is not None
        partial, gated = sum_grads(grad, second_grad, gate, x, moments, keep_gated, ctx.tiles)
        if keep_gated:
            grad, gate = gated, None
        sums, correction = ctx.setting.merge_grads(partial, scales, x)
        x_grad, totals = input_grad(grad, gate, x, moments, scales, correction, sums, ctx.tiles)
        branch_grads = x_grad, *totals

        other_grads: tuple[Tensor | None, ...] = (grad if ctx.has_shortcut else None, None, None)
        if projected:
            x, moments, scales = projected
            partial, _ = sum_grads(grad, None, None, x, moments, False, ctx.tiles)
            sums, correction = ctx.setting.merge_grads(partial, scales, x)
            x_grad, totals = input_grad(grad, None, x, moments, scales, correction, sums, ctx.tiles)
            other_grads = x_grad, *totals
        return *branch_grads, *other_grads, None, None, None


class _TritonStem(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, setting: _Setting, training: bool
    ) -> tuple[Tensor, ...]:
        x = _channels_last(x)
        moments, scales = setting.statistics(x, weight)
        y, *of_pool = normalize_and_pool(x, moments, scales, bias, training)
        if training:
            ctx.setting, ctx.tiles = setting, setting.tiles
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(moments)
            ctx.save_for_backward(x, moments, scales, *of_pool)
        return y, y.detach(), moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, moments, scales, gate, winners, winning_x = ctx.saved_tensors
        partial, gated = sum_grads(*_arrived(*grads[:2]), gate, winning_x, moments, True, ctx.tiles)
        sums, correction = ctx.setting.merge_grads(partial, scales, x)
        x_grad = unpool(gated, winners, x, moments, scales, correction)
        return x_grad, *sums.sum(0), None, None
