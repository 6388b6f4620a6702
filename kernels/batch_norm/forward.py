"""Grouped BatchNorm, forward: one pass for the moments, and one that applies them.

Activations are `[groups, rows, channels]`, as in `tiles.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import Tiling, load_affine, locate, store_pair, tile_at
from mocofast.kernels.launch import launch, operator


@triton.jit
def moments_kernel(
    x_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Over one split of a group's rows, for each channel: sum(x - shift) and sum((x - shift)^2).

    `partial` is `[groups, splits, 2, channels]`. The merge turns it into mean and variance.
    """
    group, split, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    # Sums about the first row do not cancel when the mean dwarfs the spread.
    shift = tl.load(x_ptr + group * rows * channels + channel, mask=channel < channels, other=0.0)
    sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    squares = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    row_block = split
    while row_block < tl.cdiv(rows, BLOCK_R):
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        shifted = tl.where(inside, x - shift.to(tl.float32)[None, :], 0.0)
        sums += shifted
        squares += shifted * shifted
        row_block += splits
    slot = group * splits + split
    store_pair(partial_ptr, slot, channel, channels, tl.sum(sums, 0), tl.sum(squares, 0))


@operator()
def group_moments(x: Tensor, groups: int) -> Tensor:
    """The mean and unbiased variance of each group and channel: `[groups, 2, C]`."""
    tiling = Tiling.of(x, groups)
    partial_sums = tiling.new_partial_sums(x)
    launch(
        moments_kernel, tiling.grid(tiling.splits),
        x, partial_sums, tiling.splits, tiling.rows, tiling.channels, **tiling.constants,
    )  # fmt: skip
    first_row_of_each_group = x[:: len(x) // groups, :, 0, 0]
    return tiling.merge(partial_sums, shifted_by=first_row_of_each_group)


@triton.jit
def normalize_kernel(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    other_moments_ptr: tl.tensor,
    other_weight_ptr: tl.tensor,
    other_bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """y = relu(bn(x) + shortcut), where bn(x) = (x - mean) * rstd * weight + bias.

    The shortcut is nothing, `other`, or `bn(other)` with the `other_*` arguments. `moments` are
    `[groups, 2, channels]`. `gate` is `[groups, rows, channels / 8]`: one bit for each y > 0.
    """
    group, row_block, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    mean, scale, bias = load_affine(
        moments_ptr, weight_ptr, bias_ptr, group, channel, rows, channels
    )
    y = (x - mean) * scale + bias
    if other_ptr is not None:
        other = tl.load(other_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if other_moments_ptr is not None:
            mean, scale, bias = load_affine(
                other_moments_ptr, other_weight_ptr, other_bias_ptr, group, channel, rows, channels
            )
            other = (other - mean) * scale + bias
        y += other
    tl.store(y_ptr + at, tl.where(y < 0, 0.0, y), mask=inside)
    if gate_ptr is not None:
        bits = tl.reshape((y > 0).to(tl.int32) << (channel % 8), [BLOCK_R, BLOCK_C // 8, 8])
        gate_at, gate_inside = tile_at(
            group, row_block, first_channel // 8, rows, channels // 8, BLOCK_R, BLOCK_C // 8
        )
        tl.store(gate_ptr + gate_at, tl.sum(bits, 2).to(tl.uint8), mask=gate_inside)


@operator()
def normalize(
    x: Tensor,
    moments: Tensor,
    weight: Tensor,
    bias: Tensor,
    other: Tensor | None,
    other_moments: Tensor | None,
    other_weight: Tensor | None,
    other_bias: Tensor | None,
    keep_gate: bool,
) -> tuple[Tensor, Tensor]:
    """`relu(bn(x) + other)`, and for the backward pass one bit per element: was it positive?"""
    tiling = Tiling.of(x, len(moments))
    y = torch.empty_like(x)
    gate = x.new_empty(x.numel() // 8 if keep_gate else 0, dtype=torch.uint8)
    launch(
        normalize_kernel, tiling.grid(tiling.row_blocks),
        x, moments, weight, bias, other, other_moments, other_weight, other_bias,
        y, gate if keep_gate else None, tiling.rows, tiling.channels, **tiling.constants,
    )  # fmt: skip
    return y, gate
