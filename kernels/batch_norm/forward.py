"""Triton kernels for grouped BatchNorm's forward: one sums for the statistics, one normalises.

Activations are `[groups, rows, channels]`, as in `tiles.py`. Between the two passes, `merge.py`
computes `moments` (mean and variance) and `scales` (1 / std, and weight / std).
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
    store_gate,
    store_pair,
    tile_at,
)
from mocofast.kernels.launch import launch, operator


@triton.jit
def moments_kernel(
    x_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Write the partial sums for BatchNorm's mean and variance, over one part of a BN group's rows.

    For each channel they are sum(x - origin) and sum((x - origin)^2). The origin is the group's
    first row, which avoids cancellation when the mean is far larger than the standard deviation.
    """
    group, split, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    origin = tl.load(x_ptr + group * rows * channels + channel, mask=channel < channels, other=0.0)
    sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    squares = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for step in tl.range(steps, num_stages=4):
        row_block = split * steps + step
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        shifted = tl.where(inside, x - origin.to(tl.float32)[None, :], 0.0)
        sums += shifted
        squares += shifted * shifted
    slot = group * tl.cdiv(rows, steps * BLOCK_R) + split
    store_pair(partial_ptr, slot, channel, channels, tl.sum(sums, 0), tl.sum(squares, 0))


@operator()
def sum_moments(x: Tensor, groups: int, tiles: str) -> Tensor:
    """Return partial sums `[groups, splits, 2, C]` of `x` and of its squares, for each BN group.

    `x` is taken relative to its group's first pixel. `merge_moments` turns the sums into
    BatchNorm's mean and variance.
    """
    tiling = Tiling.for_sums(x, groups, tiles)
    partial = x.new_empty((groups, tiling.splits, 2, tiling.channels), dtype=torch.float32)
    launch(moments_kernel, tiling.grid, x, partial, *tiling.sizes, **tiling.constants)
    return partial


@triton.jit
def load_affine(
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load one BN group's per-channel mean, scale and bias, for `y = (x - mean) * scale + bias`."""
    mean, _ = load_pair(moments_ptr, group, channel, channels)
    _, scale = load_pair(scales_ptr, group, channel, channels)
    return mean, scale, tl.load(bias_ptr + channel, mask=channel < channels, other=0.0)


@triton.jit
def normalize_kernel(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    other_moments_ptr: tl.tensor,
    other_scales_ptr: tl.tensor,
    other_bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Compute y = relu(bn(x) + shortcut), where bn(x) = (x - mean) * scale + bias.

    The shortcut is absent, or `other`, or `bn(other)` if the `other_*` arguments are given. If
    `gate_ptr` is given, it receives the ReLU's bit mask.
    """
    group, split, first_channel = locate(channels, BLOCK_C, BACKWARDS)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    mean, scale, bias = load_affine(moments_ptr, scales_ptr, bias_ptr, group, channel, channels)
    if other_moments_ptr is not None:
        other_mean, other_scale, other_bias = load_affine(
            other_moments_ptr, other_scales_ptr, other_bias_ptr, group, channel, channels
        )
        bias += other_bias
    for step in tl.range(steps, num_stages=3):
        row_block = split * steps + step
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        y = (x - mean) * scale + bias
        if other_ptr is not None:
            other = tl.load(other_ptr + at, mask=inside, other=0.0).to(tl.float32)
            if other_moments_ptr is not None:
                other = (other - other_mean) * other_scale
            y += other
        tl.store(y_ptr + at, tl.where(y < 0, 0.0, y), mask=inside)
        if gate_ptr is not None:
            store_gate(gate_ptr, y, group, row_block, first_channel, rows, channels)


@operator()
def normalize(
    x: Tensor,
    moments: Tensor,
    scales: Tensor,
    bias: Tensor,
    other: Tensor | None,
    other_moments: Tensor | None,
    other_scales: Tensor | None,
    other_bias: Tensor | None,
    keep_gate: bool,
    tiles: str,
) -> tuple[Tensor, Tensor]:
    """Return `relu(bn(x) + other)` with the given statistics, and the ReLU's mask for backward.

    The shortcut `other` is optional, and is normalised too if `other_moments` is given. The mask
    has one bit per element, set where the result is positive. It is empty unless `keep_gate`.
    """
    tiling = Tiling.for_elements(x, len(moments), tiles)
    y = torch.empty_like(x)
    gate = x.new_empty(x.numel() // 8 if keep_gate else 0, dtype=torch.uint8)
    launch(
        normalize_kernel, tiling.grid,
        x, moments, scales, bias, other, other_moments, other_scales, other_bias,
        y, gate if keep_gate else None, *tiling.sizes,
        **tiling.constants, BACKWARDS=TILE_SHAPES[tiles].turns_back,
    )  # fmt: skip
    return y, gate
