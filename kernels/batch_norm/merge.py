"""Triton kernels that turn a BatchNorm pass's partial sums into the next pass's coefficients.

Forward, the coefficients are the statistics. Backward, they are the parameters' gradients and the
correction to the input's gradient. Partial sums are `[groups, splits, 2, channels]`, and all
results are `[groups, 2, channels]`. `rstd` is 1 / sqrt(variance + epsilon).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON
from mocofast.kernels.batch_norm.tiles import load_pair, locate, store_pair
from mocofast.kernels.launch import launch, operator, tile

_EPSILON = tl.constexpr(EPSILON)


@triton.jit
def _add_splits(
    partial_ptr: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    BLOCK_S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    firsts = tl.zeros([BLOCK_S, channel.shape[0]], tl.float32)
    seconds = tl.zeros_like(firsts)
    done = 0
    while done < splits:
        split = done + tl.arange(0, BLOCK_S)[:, None]
        at = partial_ptr + (group * splits + split) * 2 * channels + channel[None, :]
        inside = (split < splits) & (channel[None, :] < channels)
        firsts += tl.load(at, mask=inside, other=0.0)
        seconds += tl.load(at + channels, mask=inside, other=0.0)
        done += BLOCK_S
    return tl.sum(firsts, 0), tl.sum(seconds, 0)


@triton.jit(do_not_specialize=["splits", "rows"])
def merge_moments_kernel(
    partial_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Add up one BN group's partial sums, and write its mean, variance and normalising scales.

    The sums are a = sum(x - origin) and b = sum((x - origin)^2), with an origin of zero if
    `origin_ptr` is None. Each result is a pair, and `rstd` is 1 / sqrt(variance + epsilon):

        moments = origin + a / rows, (b - a * a / rows) / (rows - 1)      mean, unbiased variance
        scales = rstd, rstd * weight
    """
    group, _, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    inside = channel < channels
    total, squares = _add_splits(partial_ptr, group, channel, splits, channels, BLOCK_S)
    mean = total / rows
    deviations = tl.maximum(squares - total * mean, 0.0, tl.PropagateNan.ALL)
    if origin_ptr is not None:
        origin = tl.load(origin_ptr + group * rows * channels + channel, mask=inside, other=0.0)
        mean += origin.to(tl.float32)
    rstd = tl.rsqrt(deviations / rows + _EPSILON)
    weight = tl.load(weight_ptr + channel, mask=inside, other=0.0)
    store_pair(moments_ptr, group, channel, channels, mean, deviations / (rows - 1))
    store_pair(scales_ptr, group, channel, channels, rstd, rstd * weight)


@triton.jit(do_not_specialize=["splits", "rows"])
def merge_grads_kernel(
    partial_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Add up one BN group's backward partial sums, and write the terms of BatchNorm's gradients.

    The sums are a = sum(g * (x - mean)) and b = sum(g), for the output's gradient g. Each result is
    a pair, and `rstd` is 1 / sqrt(variance + epsilon):

        sums = a * rstd, b                          the group's gradients of weight and bias
        correction = a * rstd^2 / rows, b / rows    slope and offset

    The input's gradient subtracts `slope * (x - mean) + offset` from g.
    """
    group, _, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    centred, bias_grad = _add_splits(partial_ptr, group, channel, splits, channels, BLOCK_S)
    rstd, _ = load_pair(scales_ptr, group, channel, channels)
    weight_grad = centred * rstd
    store_pair(sums_ptr, group, channel, channels, weight_grad, bias_grad)
    slope, offset = weight_grad * rstd / rows, bias_grad / rows
    store_pair(correction_ptr, group, channel, channels, slope, offset)


def _merge(
    kernel: Any, partial: Tensor, *inputs: Tensor | None, rows: int
) -> tuple[Tensor, Tensor]:
    groups, splits, _, channels = partial.shape
    first, second = (partial.new_empty((groups, 2, channels)) for _ in range(2))
    block = tile(on_gpu=16, interpreted=min(512, triton.next_power_of_2(channels)))
    launch(
        kernel, (triton.cdiv(channels, block), groups),
        partial, *inputs, first, second, splits, rows, channels,
        BLOCK_S=tile(on_gpu=128, interpreted=4), BLOCK_C=block, num_warps=4,
    )  # fmt: skip
    return first, second


@operator()
def merge_moments(
    partial: Tensor, origins: Tensor | None, weight: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """Return each BN group's `moments` and `scales`, both `[groups, 2, C]`, from its partial sums.

    `moments` is the mean and unbiased variance, and `scales` is 1 / std and weight / std. `origins`
    is a view of each group's first row, if the sums were taken relative to it.
    """
    return _merge(merge_moments_kernel, partial, origins, weight, rows=rows)


@operator()
def merge_grads(partial: Tensor, scales: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return each BN group's `sums` and `correction`, both `[groups, 2, C]`, for the backward pass.

    Both come from the `partial` sums of the output's gradient. `sums` is the group's gradients of
    BatchNorm's weight and bias. `correction` is the slope and offset of the term
    `slope * (x - mean) + offset`, which is subtracted on the way to the input's gradient.
    """
    return _merge(merge_grads_kernel, partial, scales, rows=rows)
