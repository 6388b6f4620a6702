"""Triton kernels that fuse the ResNet stem's BatchNorm, ReLU and 3 x 3 max-pool.

No full-size tensor is stored between the three. Only the input that wins a pooling window gets a
gradient from the pool. So the forward pass keeps those inputs, and the backward pass takes
BatchNorm's sums over them alone, which is a quarter of the data.

The image sizes are compile-time constants, since most of the instructions compute addresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.backward import load_gradient_terms
from mocofast.kernels.batch_norm.forward import load_affine
from mocofast.kernels.batch_norm.tiles import TileShape, Tiling, locate, store_gate, tile_at
from mocofast.kernels.launch import launch, operator

_TILE = TileShape(32, 64)


@triton.jit
def _pixel(
    group: tl.tensor,
    row_block: tl.tensor,
    samples: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the sample index, y and x of each row of a tile, where a row is one pixel."""
    row = row_block * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    return group * samples + row // (HEIGHT * WIDTH), row // WIDTH % HEIGHT, row % WIDTH


@triton.jit
def normalize_and_pool_kernel(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    winning_x_ptr: tl.tensor,
    samples: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Compute one tile of BatchNorm, ReLU and a 3 x 3 max-pool of stride 2.

        y[i, j] = the largest of 0 and bn(x[2i + di, 2j + dj]), for di and dj in -1, 0, 1

    `x` is `[groups * samples, HEIGHT, WIDTH, CHANNELS]`, and `y` has half its height and width. For
    the backward pass, `gate` receives the ReLU's mask, `winner` the row-major index of the largest
    of the nine inputs, and `winning_x` that input's value.
    """
    OUT_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    OUT_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    group, row_block, first_channel = locate(CHANNELS, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    out_rows = samples * OUT_HEIGHT * OUT_WIDTH
    at, inside = tile_at(group, row_block, first_channel, out_rows, CHANNELS, BLOCK_R, BLOCK_C)
    sample, out_y, out_x = _pixel(group, row_block, samples, OUT_HEIGHT, OUT_WIDTH, BLOCK_R)
    mean, scale, bias = load_affine(moments_ptr, scales_ptr, bias_ptr, group, channel, CHANNELS)

    # The maximum can be found before normalising: BatchNorm keeps the order of a channel's inputs,
    # or reverses it if the scale is negative. With a scale of zero they all tie, and the first
    # wins, as in torch.
    sign = tl.where(scale < 0, -1.0, tl.where(scale > 0, 1.0, 0.0))
    centre = ((sample * HEIGHT + 2 * out_y) * WIDTH + 2 * out_x) * CHANNELS + channel
    best = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    best_rank = tl.full([BLOCK_R, BLOCK_C], float("-inf"), tl.float32)
    winner = tl.zeros([BLOCK_R, BLOCK_C], tl.int32)
    for tap in tl.static_range(9):
        y, x = 2 * out_y + (tap // 3 - 1), 2 * out_x + (tap % 3 - 1)
        present = inside & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
        source = centre + ((tap // 3 - 1) * WIDTH + tap % 3 - 1) * CHANNELS
        value = tl.load(x_ptr + source, mask=present, other=0.0).to(tl.float32)
        wins = present & (sign * value > best_rank)
        best, best_rank = tl.where(wins, value, best), tl.where(wins, sign * value, best_rank)
        winner = tl.where(wins, tap, winner)
    result = (best - mean) * scale + bias
    tl.store(y_ptr + at, tl.where(result < 0, 0.0, result), mask=inside)
    if gate_ptr is not None:
        store_gate(gate_ptr, result, group, row_block, first_channel, out_rows, CHANNELS)
        tl.store(winner_ptr + at, winner.to(tl.uint8), mask=inside)
        tl.store(winning_x_ptr + at, best, mask=inside)


@operator()
def normalize_and_pool(
    x: Tensor, moments: Tensor, scales: Tensor, bias: Tensor, training: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `max_pool(relu(bn(x)))`, followed by three tensors for the backward pass.

    Those are the ReLU's bit mask, the position of each pooling window's maximum, and the value of
    `x` there. They are empty unless `training`.
    """
    samples, channels, height, width = x.shape
    y = x.new_empty((samples, (height + 1) // 2, (width + 1) // 2, channels)).permute(0, 3, 1, 2)
    kept = y.numel() if training else 0
    gate, winners = (x.new_empty(count, dtype=torch.uint8) for count in (kept // 8, kept))
    winning_x = torch.empty_like(y) if training else x.new_empty(0)
    tiling = Tiling.of(y, len(moments), _TILE, most_steps=1)
    launch(
        normalize_and_pool_kernel, tiling.grid,
        x, moments, scales, bias, y, *((gate, winners, winning_x) if training else [None] * 3),
        samples // tiling.groups, HEIGHT=height, WIDTH=width, CHANNELS=channels, **tiling.constants,
    )  # fmt: skip
    return y, gate, winners, winning_x


@triton.jit
def unpool_kernel(
    gated_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    samples: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Compute one tile of the input's gradient, back through the max-pool and the BatchNorm.

        x_grad = (g - offset - (x - mean) * slope) * scale

    `gated` is the pooled output's gradient after the ReLU's mask, and g is its sum over the windows
    in which this input was the maximum. Each input gathers from the at most four windows that
    contain it, so no atomic operation is needed.
    """
    OUT_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    OUT_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    group, row_block, first_channel = locate(CHANNELS, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    rows = samples * HEIGHT * WIDTH
    at, inside = tile_at(group, row_block, first_channel, rows, CHANNELS, BLOCK_R, BLOCK_C)
    sample, y, x = _pixel(group, row_block, samples, HEIGHT, WIDTH, BLOCK_R)
    first_window = ((sample * OUT_HEIGHT + y // 2) * OUT_WIDTH + x // 2) * CHANNELS + channel
    grad = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for window in tl.static_range(4):
        out_y, out_x = y // 2 + window // 2, x // 2 + window % 2
        tap_y, tap_x = y + 1 - 2 * out_y, x + 1 - 2 * out_x
        present = inside & (tap_y >= 0) & (tap_x >= 0) & (out_y < OUT_HEIGHT) & (out_x < OUT_WIDTH)
        source = first_window + (window // 2 * OUT_WIDTH + window % 2) * CHANNELS
        gated = tl.load(gated_ptr + source, mask=present, other=0.0).to(tl.float32)
        winner = tl.load(winner_ptr + source, mask=present, other=0).to(tl.int32)
        grad += tl.where(winner == tap_y * 3 + tap_x, gated, 0.0)
    offset, mean, slope, scale = load_gradient_terms(
        moments_ptr, scales_ptr, correction_ptr, group, channel, CHANNELS
    )
    centred = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32) - mean
    tl.store(x_grad_ptr + at, (grad - offset - centred * slope) * scale, mask=inside)


@operator()
def unpool(
    gated: Tensor, winners: Tensor, x: Tensor, moments: Tensor, scales: Tensor, correction: Tensor
) -> Tensor:
    """Return the gradient of `x`, back through the max-pool and the BatchNorm.

    `gated` is the pooled output's gradient after the ReLU's mask. `winners` holds the position of
    each pooling window's maximum.
    """
    samples, channels, height, width = x.shape
    x_grad = torch.empty_like(x)
    tiling = Tiling.of(x, len(moments), _TILE, most_steps=1)
    launch(
        unpool_kernel, tiling.grid,
        gated, winners, x, moments, scales, correction, x_grad, samples // tiling.groups,
        HEIGHT=height, WIDTH=width, CHANNELS=channels, **tiling.constants,
    )  # fmt: skip
    return x_grad
