"""Grouped BatchNorm, backward: one pass for the two sums, and one for the input's gradient.

Activations and their gradients are `[groups, rows, channels]`, as in `tiles.py`.
"""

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
    """`grad` where the ReLU's output was positive, and 0 elsewhere. The gate has a bit for each."""
    at, inside = tile_at(
        group, row_block, first_channel // 8, rows, channels // 8, BLOCK_R, BLOCK_C // 8
    )
    packed = tl.load(gate_ptr + at, mask=inside, other=0).to(tl.int32)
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
    """Over one split of a group's rows, for each channel:

        g = (grad + second_grad) * gate
        weight_grad = sum(g * (x - mean) * rstd)
        bias_grad = sum(g)

    `partial` is `[groups, splits, 2, channels]`. `gated`, if there is one, receives g.
    """
    group, split, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    mean, rstd = load_moments(moments_ptr, group, channel, rows, channels)
    centred_sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    sums = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    row_block = split
    while row_block < tl.cdiv(rows, BLOCK_R):
        at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
        x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if second_grad_ptr is not None:
            grad += tl.load(second_grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if gate_ptr is not None:
            grad = _through_relu(
                grad, gate_ptr, group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C
            )
        if gated_ptr is not None:
            tl.store(gated_ptr + at, grad, mask=inside)
        centred_sums += grad * (x - mean[None, :])
        sums += grad
        row_block += splits
    weight_grad, bias_grad = tl.sum(centred_sums, 0) * rstd, tl.sum(sums, 0)
    store_pair(partial_ptr, group * splits + split, channel, channels, weight_grad, bias_grad)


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
    """With g = grad * gate, and the group's two `sums` `[groups, 2, channels]` from above:

    x_grad = (g - bias_grad / rows - (x - mean) * rstd * weight_grad / rows) * rstd * weight
    """
    group, row_block, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    grad = tl.load(grad_ptr + at, mask=inside, other=0.0).to(tl.float32)
    if gate_ptr is not None:
        grad = _through_relu(
            grad, gate_ptr, group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C
        )
    mean, rstd = load_moments(moments_ptr, group, channel, rows, channels)
    weight_grad, bias_grad = load_pair(sums_ptr, group, channel, channels)
    scale = rstd * tl.load(weight_ptr + channel, mask=channel < channels, other=0.0)
    x_grad = (grad - bias_grad / rows - (x - mean) * (rstd * weight_grad / rows)) * scale
    tl.store(x_grad_ptr + at, x_grad, mask=inside)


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
