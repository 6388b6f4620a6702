"""The stem's BatchNorm, ReLU and 3 x 3 max-pool, with no full-size activation in between."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import Tiling, load_affine, locate, tile_at
from mocofast.kernels.launch import launch, operator

_NO_WINNER = tl.constexpr(9)


@triton.jit
def _pixel(
    group: tl.tensor,
    row_block: tl.tensor,
    samples: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sample, y and x of each row of a tile."""
    row = row_block * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    return group * samples + row // (height * width), row // width % height, row % width


@triton.jit
def normalize_and_pool_kernel(
    x_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    samples: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """y[i, j] = the largest of 0 and bn(x[2i + di, 2j + dj]), for di and dj in -1, 0, 1.

    `x` is `[groups * samples, height, width, channels]`, and `y` has half its height and width.
    `winner`, shaped as `y`, tells which of the nine inputs it was, row by row, or 9 for none.
    """
    group, row_block, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    out_height, out_width = (height + 1) // 2, (width + 1) // 2
    out_rows = samples * out_height * out_width
    at, inside = tile_at(group, row_block, first_channel, out_rows, channels, BLOCK_R, BLOCK_C)
    sample, out_y, out_x = _pixel(group, row_block, samples, out_height, out_width, BLOCK_R)
    mean, scale, bias = load_affine(
        moments_ptr, weight_ptr, bias_ptr, group, channel, samples * height * width, channels
    )
    best = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)  # Starting at zero is the ReLU.
    winner = tl.full([BLOCK_R, BLOCK_C], _NO_WINNER, tl.int32)
    for tap in tl.static_range(9):
        y, x = 2 * out_y - 1 + tap // 3, 2 * out_x - 1 + tap % 3
        present = inside & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        source = x_ptr + (((sample * height + y) * width + x) * channels + channel)
        value = (tl.load(source, mask=present, other=0.0).to(tl.float32) - mean) * scale + bias
        wins = present & (value > best)
        best, winner = tl.where(wins, value, best), tl.where(wins, tap, winner)
    tl.store(y_ptr + at, best, mask=inside)
    if winner_ptr is not None:
        tl.store(winner_ptr + at, winner.to(tl.uint8), mask=inside)


@operator()
def normalize_and_pool(
    x: Tensor, moments: Tensor, weight: Tensor, bias: Tensor, keep_winners: bool
) -> tuple[Tensor, Tensor]:
    """The pooled activation, and for the backward pass which of its nine inputs each one took."""
    samples, channels, height, width = x.shape
    y = x.new_empty((samples, (height + 1) // 2, (width + 1) // 2, channels)).permute(0, 3, 1, 2)
    winners = x.new_empty(y.numel() if keep_winners else 0, dtype=torch.uint8)
    tiling = Tiling.of(y, len(moments), block_rows=32)
    launch(
        normalize_and_pool_kernel, tiling.grid(tiling.row_blocks),
        x, moments, weight, bias, y, winners if keep_winners else None,
        samples // tiling.groups, height, width, channels, **tiling.constants,
    )  # fmt: skip
    return y, winners


@triton.jit
def unpool_kernel(
    grad_ptr: tl.tensor,
    second_grad_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    samples: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """x_grad = the sum of grad + second_grad over the pooling windows that this input won.

    `x_grad` is `[samples, height, width, channels]`, and the others have the pooled size.
    Each input gathers from the at most four windows that hold it, so nothing is atomic.
    """
    group, row_block, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)[None, :]
    rows = samples * height * width
    at, inside = tile_at(group, row_block, first_channel, rows, channels, BLOCK_R, BLOCK_C)
    sample, y, x = _pixel(group, row_block, samples, height, width, BLOCK_R)
    out_height, out_width = (height + 1) // 2, (width + 1) // 2
    total = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for window in tl.static_range(4):
        out_y, out_x = y // 2 + window // 2, x // 2 + window % 2
        tap_y, tap_x = y + 1 - 2 * out_y, x + 1 - 2 * out_x
        present = inside & (tap_y >= 0) & (tap_x >= 0) & (out_y < out_height) & (out_x < out_width)
        source = ((sample * out_height + out_y) * out_width + out_x) * channels + channel
        grad = tl.load(grad_ptr + source, mask=present, other=0.0).to(tl.float32)
        if second_grad_ptr is not None:
            grad += tl.load(second_grad_ptr + source, mask=present, other=0.0).to(tl.float32)
        winner = tl.load(winner_ptr + source, mask=present, other=0).to(tl.int32)
        total += tl.where(winner == tap_y * 3 + tap_x, grad, 0.0)
    tl.store(x_grad_ptr + at, total, mask=inside)


@operator()
def unpool(grad: Tensor, second_grad: Tensor | None, winners: Tensor, like: Tensor) -> Tensor:
    """The gradient before the ReLU and the pool, in the shape of `like`."""
    samples, channels, height, width = like.shape
    x_grad = torch.empty_like(like)
    tiling = Tiling.of(like, groups=1, block_rows=32)
    launch(
        unpool_kernel, tiling.grid(tiling.row_blocks),
        grad, second_grad, winners, x_grad, samples, height, width, channels, **tiling.constants,
    )  # fmt: skip
    return x_grad
