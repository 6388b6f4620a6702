"""The Triton code for a folded bottleneck's output and the next block's first convolution.

It implements `block_output` of `algebra.py`. If the block is narrow enough, one kernel computes the
output and multiplies it by the next convolution's weight while it is still in the registers, so the
wide output is not read again.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import load_pair, store_pair
from mocofast.kernels.fold.algebra import Halved, Output, Term
from mocofast.kernels.fold.gate import new_gate, store_gate
from mocofast.kernels.fold.multiply import (
    multiply_and_sum,
    multiply_with_relu,
    new_skip,
    unless_empty,
)
from mocofast.kernels.fold.tiles import (
    TileShape,
    add_product,
    block,
    load_block,
    store_block,
    subsampled,
)
from mocofast.kernels.launch import launch, operator


@triton.jit
def _normalized(
    rows: tl.tensor,
    weight_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    group: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Return output channels `n` of a 1 x 1 convolution and its BatchNorm, for a tile of `rows`.

    The result is `(rows @ weight.T) * scale + shift`, with the BN group's scale and shift.
    """
    weight = load_block(weight_ptr, n, tl.arange(0, rows.shape[1]), N, K)
    scale, shift = load_pair(affine_ptr, group, n[None, :], N)
    zeros = tl.zeros([rows.shape[0], n.shape[0]], tl.float32)
    return add_product(zeros, rows, tl.trans(weight)) * scale + shift


@triton.jit
def multiply_twice_kernel(
    following_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    y_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    a_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_weight_ptr: tl.tensor,
    x_affine_ptr: tl.tensor,
    next_weight_ptr: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    N: tl.constexpr,
    NEXT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_X: tl.constexpr,
    BLOCK_NEXT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Compute a bottleneck's output y and the next block's first 1 x 1 convolution, in one pass.

    A program takes one block of rows (pixels), and each block of y's N columns in turn:

        y = relu(bn(a @ weight.T) + shortcut)      the shortcut is x, or bn(x @ x_weight.T)
        following += y @ next_weight.T

    `skip` receives every second pixel of y, and `gate` a bit that is set where y > 0. `sums`
    receives the block's sum(following) and sum(following^2), taken after `following` is rounded.
    """
    group, first_row = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_R
    start, remaining = group * rows + first_row, rows - first_row
    row, next_n = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_NEXT)
    a = load_block(a_ptr + start * K, row, tl.arange(0, BLOCK_K), remaining, K)
    if x_weight_ptr is not None:
        x = load_block(x_ptr + start * X_K, row, tl.arange(0, BLOCK_X), remaining, X_K)
    if skip_ptr is not None:
        place, places = subsampled(first_row + row, HEIGHT, WIDTH, rows)

    following = tl.zeros([BLOCK_R, BLOCK_NEXT], tl.float32)
    for first_n in tl.range(0, N, BLOCK_C, num_stages=STAGES):
        n = first_n + tl.arange(0, BLOCK_C)
        y = _normalized(a, weight_ptr, affine_ptr, group, n, N, K)
        if x_weight_ptr is not None:
            y += _normalized(x, x_weight_ptr, x_affine_ptr, group, n, N, X_K)
        else:
            y += load_block(x_ptr + start * N, row, n, remaining, N).to(tl.float32)
        y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
        if gate_ptr is not None:
            store_gate(gate_ptr, y, group, first_row + row, first_n, rows, N)
        y = y.to(a.dtype)
        if y_ptr is not None:
            store_block(y_ptr + start * N, row, n, remaining, N, y)
        if skip_ptr is not None:
            store_block(skip_ptr + group * places * N, place, n, places, N, y)
        next_weight = load_block(next_weight_ptr, next_n, n, NEXT, N)
        following = add_product(following, y, tl.trans(next_weight))

    following = following.to(a.dtype)
    store_block(following_ptr + start * NEXT, row, next_n, remaining, NEXT, following)
    stored = tl.where(row[:, None] < remaining, following.to(tl.float32), 0.0)
    slot = group * tl.num_programs(0) + tl.program_id(0)
    store_pair(sums_ptr, slot, next_n, NEXT, tl.sum(stored, 0), tl.sum(stored * stored, 0))


@operator()
def _multiply_twice(
    a: Tensor,
    weight: Tensor,
    affine: Tensor,
    x: Tensor,
    x_weight: Tensor | None,
    x_affine: Tensor | None,
    next_weight: Tensor,
    halved: list[int],
    training: bool,
) -> list[Tensor]:
    """Launch the kernel that computes a bottleneck's output and the next convolution together.

    Return the fields of an `Output` as a list: y, skip, gate, following and following_sums. Those
    that nothing will read are empty tensors.
    """
    (groups, rows, k), (next_width, n) = a.shape, next_weight.shape
    x_k = 0 if x_weight is None else x.shape[2]
    shape = TileShape(64, 64, k + x_k, warps=4, stages=2)
    block_r = block(rows, shape.rows, 1024)
    row_blocks = triton.cdiv(rows, block_r)
    y = a.new_empty((groups if training or not halved else 0, rows, n))
    skip, gate = new_skip(a, (groups, rows, n), halved), new_gate(a, groups * training, rows, n)
    following = a.new_empty((groups, rows, next_width))
    sums = affine.new_empty((groups, row_blocks, 2, next_width))
    height, width = halved or (0, 0)
    whole_k, whole_x, whole_next = (block(size, 512) for size in (k, x_k, next_width))
    launch(
        multiply_twice_kernel, (row_blocks, groups),
        following, sums, *map(unless_empty, (y, skip, gate)),
        a, weight, affine, x, x_weight, x_affine, next_weight, rows,
        K=k, X_K=x_k, N=n, NEXT=next_width, HEIGHT=height, WIDTH=width,
        BLOCK_R=block_r, BLOCK_C=block(n, shape.columns, 128), BLOCK_K=whole_k, BLOCK_X=whole_x,
        BLOCK_NEXT=whole_next, STAGES=shape.stages, **shape.options,
        flops=2 * groups * rows * n * (k + x_k + next_width),
    )  # fmt: skip
    return [y, skip, gate, following, sums]


def _fits_one_kernel(terms: Sequence[Term], next_weight: Tensor) -> bool:
    inner = sum(term.rows.shape[2] for term in terms)
    return next_weight.dtype != torch.float32 and inner <= 128 and len(next_weight) <= 128


def block_output(
    terms: Sequence[Term],
    identity: Tensor | None,
    next_weight: Tensor | None,
    halved: Halved,
    training: bool,
) -> Output:
    following = sums = None
    if next_weight is not None and _fits_one_kernel(terms, next_weight):
        (a, matrix, affine), *projection = terms
        x, x_matrix, x_affine = projection[0] if projection else (identity, None, None)
        assert affine is not None and x is not None
        x_weight = None if x_matrix is None else x_matrix.T
        y, skip, gate, following, sums = _multiply_twice(
            a, matrix.T, affine, x, x_weight, x_affine, next_weight, [*(halved or ())], training
        )
    else:
        y, skip, gate = multiply_with_relu(terms, identity, halved, training)
        if next_weight is not None:
            following, sums = multiply_and_sum(Term(y, next_weight.T))
    return Output(unless_empty(y), skip if halved else y, unless_empty(gate), following, sums)
