"""The bit mask (gate) that the fold's ReLU saves for the backward pass: a bit is set where y > 0.

The bits are in the order in which tensor cores hold a row of a product. Four threads share a row,
and each holds two of every eight columns. So a thread packs its own 16 of 64 columns into one word,
and never needs another thread's values. The gate is int16 `[groups, columns / 64, rows, 4]`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def new_gate(like: Tensor, groups: int, rows: int, columns: int) -> Tensor:
    return like.new_empty((groups, triton.cdiv(columns, 64), rows, 4), dtype=torch.int16)


@triton.jit
def _words_at(
    gate_ptr: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of the 16-bit words that hold one tile's ReLU bits, and a bounds mask.

    Both have the shape `[tile's rows, BLOCK_C / 64, 4]`.
    """
    PLANES: tl.constexpr = (COLUMNS + 63) // 64
    plane = first_column // 64 + tl.arange(0, BLOCK_C // 64)[None, :, None]
    at = (plane * rows + row[:, None, None]) * 4 + tl.arange(0, 4)[None, None, :]
    return gate_ptr + group * PLANES * rows * 4 + at, (row[:, None, None] < rows) & (plane < PLANES)


@triton.jit
def _bit_of_column(BLOCK_C: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK_C)[None, :]
    return 1 << (column // 8 % 8 * 2 + column % 2)


@triton.jit
def store_gate(
    gate_ptr: tl.tensor,
    y: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCK_R: tl.constexpr = y.shape[0]
    BLOCK_C: tl.constexpr = y.shape[1]
    bits = tl.where(y > 0, _bit_of_column(BLOCK_C), 0)
    words = tl.sum(tl.sum(tl.reshape(bits, [BLOCK_R, BLOCK_C // 64, 8, 4, 2]), 4), 2)
    at, inside = _words_at(gate_ptr, group, row, first_column, rows, COLUMNS, BLOCK_C)
    tl.store(at, words.to(tl.int16), mask=inside)


@triton.jit
def load_gate(
    gate_ptr: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tensor:
    at, inside = _words_at(gate_ptr, group, row, first_column, rows, COLUMNS, BLOCK_C)
    return tl.load(at, mask=inside, other=0)


@triton.jit
def through_gate(words: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Return a tile of `grad`, zeroed wherever the ReLU's output was not positive.

    `words` holds the tile's packed ReLU bits, as `load_gate` returns them.
    """
    BLOCK_R: tl.constexpr = grad.shape[0]
    BLOCK_C: tl.constexpr = grad.shape[1]
    spread = tl.broadcast_to(words[:, :, None, :, None], [BLOCK_R, BLOCK_C // 64, 8, 4, 2])
    bits = tl.reshape(spread, [BLOCK_R, BLOCK_C]).to(tl.int32) & _bit_of_column(BLOCK_C)
    return tl.where(bits != 0, grad, 0.0)
