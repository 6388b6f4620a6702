"""Grouped BatchNorm, backward: one pass for the two sums, and one for the input's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import (
    Tiling,
    load_moments,
    load_pair,
    locate,
    store_pair,
    tile_at,
)
from mocofast.kernels.launch import launch, operator


@triton.jit
def _through_relu(
    grad: tl.tensor,
    gate_ptr: tl.tensor,
    group: tl.tensor,
    row_block: tl.tensor,
    first_channel: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tensor:
    at, inside = tile_at(
        group, row_block, first_channel // 8, rows, channels // 8, BLOCK_R, BLOCK_C // 8
    )
    packed = tl.load(gate_ptr + at, inside, 0).to(tl.int32)
    bits = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    return tl.where(tl.reshape(bits, [BLOCK_R, BLOCK_C]) != 0, grad, 0.0)


@triton.jit
def sum_grads_kernel(
    grad_ptr: tl.tensor,
    second_grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    group, split, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    mean, rstd = load_moments(moments_ptr, group, channel, rows, channels)
    along_x = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    plain = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    row_block = split
    while row_block < tl.cdiv(rows, BLOCK_R):
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + at, inside, 0.0).to(tl.float32)
        if second_grad_ptr is not None:
            grad += tl.load(second_grad_ptr + at, inside, 0.0).to(tl.float32)
        if gate_ptr is not None:
            grad = _through_relu(
                grad, gate_ptr, group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C
            )
        if gated_ptr is not None:
            tl.store(gated_ptr + at, grad, inside)
        along_x += grad * (x - mean[None, :])
        plain += grad
        row_block += splits
    slot = group * splits + split
    store_pair(partial_ptr, slot, channel, channels, tl.sum(along_x, 0) * rstd, tl.sum(plain, 0))


@operator()
def sum_grads(
    grad: Tensor,
    second_grad: Tensor | None,
    gate: Tensor | None,
    x: Tensor,
    moments: Tensor,
    keep_gated: bool,
) -> tuple[Tensor, Tensor]:
    """Each group's gradients of scale and shift `[groups, 2, C]`, and the gated gradient."""
    tiling = Tiling.of(x, len(moments))
    partial_sums = tiling.new_partial_sums(x)
    gated = torch.empty_like(x) if keep_gated else x.new_empty(0)
    launch(
        sum_grads_kernel, tiling.grid(tiling.splits),
        grad, second_grad, gate, x, moments, gated if keep_gated else None, partial_sums,
        tiling.splits, tiling.rows, tiling.channels, **tiling.constants,
    )  # fmt: skip
    return tiling.merge(partial_sums), gated


@triton.jit
def input_grad_kernel(
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    group, row_block, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + at, inside, 0.0).to(tl.float32)
    if gate_ptr is not None:
        grad = _through_relu(
            grad, gate_ptr, group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C
        )
    mean, rstd = load_moments(moments_ptr, group, channel, rows, channels)
    along_x, plain = load_pair(sums_ptr, group, channel, channels)
    scale = rstd * tl.load(weight_ptr + channel, channel < channels, 0.0)
    x_grad = (grad - plain / rows - (x - mean) * (rstd * along_x / rows)) * scale
    tl.store(x_grad_ptr + at, x_grad, inside)


@operator()
def input_grad(
    grad: Tensor, gate: Tensor | None, x: Tensor, moments: Tensor, weight: Tensor, sums: Tensor
) -> Tensor:
    tiling = Tiling.of(x, len(moments))
    x_grad = torch.empty_like(x)
    launch(
        input_grad_kernel, tiling.grid(tiling.row_blocks),
        grad, gate, x, moments, weight, sums, x_grad, tiling.rows, tiling.channels,
        **tiling.constants,
    )  # fmt: skip
    return x_grad
