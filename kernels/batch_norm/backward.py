"""Triton kernels for grouped BatchNorm's backward: one for two sums, one for the input's gradient.

Activations and their gradients are `[groups, rows, channels]`, as in `tiles.py`. `moments`,
`scales`, `sums` and `correction` come from `merge.py`. `gate` is the ReLU's bit mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import (
    TILE_SHAPES,
    Tiling,
    load_pair,
    locate,
    store_pair,
    through_gate,
    tile_at,
)
from mocofast.kernels.launch import launch, loop_bound, operator


@triton.jit
def sum_grads_kernel(
    grad_ptr: tl.tensor,
    second_grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write the partial sums for BatchNorm's backward pass, over one part of a BN group's rows.

    For each channel they are sum(g * (x - mean)) and sum(g). Here g = (grad + second_grad) * gate,
    where `gate` is the ReLU's mask. If `gated_ptr` is given, g is also stored there.
    """
    group, split, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    mean, _ = load_pair(moments_ptr, group, channel, channels)
    centred_sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        row_block = split * steps + step
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if second_grad_ptr is not None:
            grad += tl.load(second_grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if gate_ptr is not None:
            grad = through_gate(gate_ptr, grad, group, row_block, first_channel, rows, channels)
        if gated_ptr is not None:
            tl.store(gated_ptr + at, grad, mask=inside)
        centred_sums += grad * (x - mean[None, :])
        sums += grad
    slot = group * tl.cdiv(rows, steps * BLOCK_R) + split
    store_pair(partial_ptr, slot, channel, channels, tl.sum(centred_sums, 0), tl.sum(sums, 0))


@operator()
def sum_grads(
    grad: Tensor,
    second_grad: Tensor | None,
    gate: Tensor | None,
    x: Tensor,
    moments: Tensor,
    keep_gated: bool,
    tiles: str,
) -> tuple[Tensor, Tensor]:
    """Return the partial sums for BatchNorm's backward pass, and the gradient g before the ReLU.

    g is `grad + second_grad`, masked by the ReLU's `gate`, and is returned empty unless
    `keep_gated`. The sums of g * (x - mean) and of g are `[groups, splits, 2, C]`, for
    `merge_grads`.
    """
    tiling = Tiling.for_sums(x, len(moments), tiles)
    partial = moments.new_empty((tiling.groups, tiling.splits, 2, tiling.channels))
    gated = torch.empty_like(x) if keep_gated else x.new_empty(0)
    launch(
        sum_grads_kernel, tiling.grid,
        grad, second_grad, gate, x, moments, gated if keep_gated else None, partial, *tiling.sizes,
        # With three fp32 tiles in each pipeline stage, a third stage would overflow the shared
        # memory of smaller GPUs.
        **tiling.constants, STAGES=3 if x.itemsize == 2 else 2,
    )  # fmt: skip
    return partial, gated


@triton.jit
def load_gradient_terms(
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Load one BN group's per-channel offset, mean, slope and scale, for the input's gradient.

    They are the coefficients of `x_grad = (g - offset - (x - mean) * slope) * scale`.
    """
    mean, _ = load_pair(moments_ptr, group, channel, channels)
    _, scale = load_pair(scales_ptr, group, channel, channels)
    slope, offset = load_pair(correction_ptr, group, channel, channels)
    return offset, mean, slope, scale


@triton.jit
def input_grad_kernel(
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Compute the gradient of BatchNorm's input, where `gate` is the mask of the ReLU after it.

        x_grad = (grad * gate - offset - (x - mean) * slope) * scale

    The first programs also add the BN groups' `sums` into `totals` `[2, channels]`, the gradients
    of weight and bias, which would otherwise take a launch of their own.
    """
    group, split, first_channel = locate(channels, BLOCK_C, BACKWARDS)
    if (group == 0) & (split == 0):
        column = first_channel + tl.arange(0, BLOCK_C)
        weight_grad, bias_grad = tl.zeros([BLOCK_C], tl.float32), tl.zeros([BLOCK_C], tl.float32)
        for each in range(groups):
            of_weight, of_bias = load_pair(sums_ptr, each, column, channels)
            weight_grad, bias_grad = weight_grad + of_weight, bias_grad + of_bias
        store_pair(totals_ptr, 0, column, channels, weight_grad, bias_grad)

    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    offset, mean, slope, scale = load_gradient_terms(
        moments_ptr, scales_ptr, correction_ptr, group, channel, channels
    )
    for step in tl.range(steps, num_stages=3):
        row_block = split * steps + step
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if gate_ptr is not None:
            grad = through_gate(gate_ptr, grad, group, row_block, first_channel, rows, channels)
        tl.store(x_grad_ptr + at, (grad - offset - (x - mean) * slope) * scale, mask=inside)


@operator()
def input_grad(
    grad: Tensor,
    gate: Tensor | None,
    x: Tensor,
    moments: Tensor,
    scales: Tensor,
    correction: Tensor,
    sums: Tensor,
    tiles: str,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of BatchNorm's input `x`, and its weight and bias gradients `[2, C]`."""
    tiling = Tiling.for_elements(x, len(moments), tiles)
    x_grad, totals = torch.empty_like(x), torch.empty_like(sums[0])
    launch(
        input_grad_kernel, tiling.grid,
        grad, gate, x, moments, scales, correction, sums, x_grad, totals,
        loop_bound(tiling.groups), *tiling.sizes,
        **tiling.constants, BACKWARDS=TILE_SHAPES[tiles].turns_back,
    )  # fmt: skip
    return x_grad, totals
