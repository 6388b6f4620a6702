"""`multiply` of `algebra.py` in Triton: large rows times small matrices, with an epilogue."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import (
    load_pair,
    locate,
    store_gate,
    store_pair,
    through_gate,
    tile_at,
)
from mocofast.kernels.fold.algebra import Product, Term
from mocofast.kernels.fold.tiles import DEFAULT_TILES, add_product, block, fitted_tiles, load_block
from mocofast.kernels.launch import launch, loop_bound, operator


@triton.jit
def _term(
    rows_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    inner: tl.tensor,
    group_stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    group: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """One tile of `(rows @ matrix) * scale + shift`."""
    rows_at = rows_ptr + (group * rows + first_row) * inner
    matrix_at = matrix_ptr + group * group_stride
    total = tl.zeros([BLOCK_R, column.shape[0]], tl.float32)
    for start in range(0, inner, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = load_block(rows_at, tl.arange(0, BLOCK_R), k, rows - first_row, inner)
        if TRANSPOSED:
            right = tl.trans(load_block(matrix_at, column, k, columns, inner))
        else:
            right = load_block(matrix_at, k, column, inner, columns)
        total = add_product(total, left, right)
    if affine_ptr is not None:
        scale, shift = load_pair(affine_ptr, group, column[None, :], columns)
        total = total * scale + shift
    return total


@triton.jit
def multiply_kernel(
    y_ptr: tl.tensor,
    new_gate_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    moment_sums_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    inner: tl.tensor,
    group_stride: tl.tensor,
    other_rows_ptr: tl.tensor,
    other_matrix_ptr: tl.tensor,
    other_affine_ptr: tl.tensor,
    other_inner: tl.tensor,
    other_group_stride: tl.tensor,
    addend_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TRANSPOSED: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """y = term + other term + addend, then through a ReLU or back through a ReLU's `gate`.

    `y` is `[groups, rows, columns]`, and any part of the sum may be absent. `new_gate` receives
    a bit for each y > 0. For each block of rows, `sums` receives sum(y) before y is rounded, and
    `moment_sums` receives the pair sum(y), sum(y^2) after it.
    """
    group, row_block, first_column = locate(columns, BLOCK_C)
    first_row, column = row_block * BLOCK_R, first_column + tl.arange(0, BLOCK_C)
    at, inside = tile_at(group, row_block, first_column, rows, columns, BLOCK_R, BLOCK_C)
    if addend_ptr is not None:  # Asked for first, so that it arrives during the products.
        addend = tl.load(addend_ptr + at, mask=inside, other=0.0)
    y = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    if rows_ptr is not None:
        y = _term(
            rows_ptr, matrix_ptr, affine_ptr, inner, group_stride, TRANSPOSED,
            group, first_row, column, rows, columns, BLOCK_R, BLOCK_K,
        )  # fmt: skip
    if other_rows_ptr is not None:
        y += _term(
            other_rows_ptr, other_matrix_ptr, other_affine_ptr, other_inner, other_group_stride,
            TRANSPOSED, group, first_row, column, rows, columns, BLOCK_R, BLOCK_K,
        )  # fmt: skip
    if addend_ptr is not None:
        y += addend.to(tl.float32)

    slot = group * tl.cdiv(rows, BLOCK_R) + row_block
    if RELU:
        y = tl.where(y < 0, 0.0, y)
    if gate_ptr is not None:
        y = through_gate(gate_ptr, y, group, row_block, first_column, rows, columns)
        tl.store(sums_ptr + slot * columns + column, tl.sum(y, 0), mask=column < columns)
    y = y.to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + at, y, mask=inside)
    stored = y.to(tl.float32)
    if new_gate_ptr is not None:
        store_gate(new_gate_ptr, stored, group, row_block, first_column, rows, columns)
    if moment_sums_ptr is not None:
        stored = tl.where(inside, stored, 0.0)
        total, squares = tl.sum(stored, 0), tl.sum(stored * stored, 0)
        store_pair(moment_sums_ptr, slot, column, columns, total, squares)


def _term_arguments(
    rows: Tensor | None, matrix: Tensor | None, affine: Tensor | None
) -> tuple[object, ...]:
    if rows is None or matrix is None:
        return (None,) * 5
    group_stride = matrix.stride(0) if matrix.ndim == 3 else 0
    return rows, matrix, affine, loop_bound(rows.shape[2]), group_stride


@operator()
def _multiply(
    rows: Tensor | None,
    matrix: Tensor | None,
    affine: Tensor | None,
    other_rows: Tensor | None,
    other_matrix: Tensor | None,
    other_affine: Tensor | None,
    addend: Tensor | None,
    gate: Tensor | None,
    relu: bool,
    keep_gate: bool,
    keep_moment_sums: bool,
    tiles: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if rows is not None and matrix is not None:
        y = rows.new_empty((*rows.shape[:2], matrix.shape[-1]))
    else:
        assert addend is not None
        y = torch.empty_like(addend)
    groups, row_count, columns = y.shape
    inner = sum(each.shape[2] for each in (rows, other_rows) if each is not None)

    shape = fitted_tiles(tiles, row_count, columns, y.dtype)
    row_blocks = triton.cdiv(row_count, shape.rows)
    new_gate = y.new_empty(y.numel() // 8 if keep_gate else 0, dtype=torch.uint8)
    sums, moment_sums = (
        y.new_empty(size if wanted else 0, dtype=torch.float32)
        for size, wanted in (
            ((groups, row_blocks, columns), gate is not None),
            ((groups, row_blocks, 2, columns), keep_moment_sums),
        )
    )
    launch(
        multiply_kernel, (row_blocks * triton.cdiv(columns, shape.columns), groups),
        y, *(_unless_empty(each) for each in (new_gate, sums, moment_sums)),
        *_term_arguments(rows, matrix, affine),
        *_term_arguments(other_rows, other_matrix, other_affine),
        addend, gate, row_count, columns,
        TRANSPOSED=matrix is not None and not matrix.is_contiguous(), RELU=relu,
        BLOCK_R=shape.rows, BLOCK_C=shape.columns, BLOCK_K=block(inner, shape.inner),
        num_warps=shape.warps, num_stages=shape.stages, flops=2 * y.numel() * inner,
        # Left to itself, the compiler spills in these cases to stay within 128 registers.
        maxnreg_on_sm_80=None if gate is None else 255, maxnreg_on_sm_100=255,
    )  # fmt: skip
    return y, new_gate, sums, moment_sums


def _unless_empty(tensor: Tensor) -> Tensor | None:
    """An operator cannot return None."""
    return tensor if tensor.numel() else None


def multiply(
    terms: Sequence[Term],
    addend: Tensor | None = None,
    *,
    relu: bool = False,
    keep_gate: bool = False,
    gate: Tensor | None = None,
    keep_moment_sums: bool = False,
    tiles: str = DEFAULT_TILES,
) -> Product:
    """At most two terms. Their matrices are either both dense, or both transposes of dense ones."""
    first, other, *_ = *terms, (None, None, None), (None, None, None)
    y, *extras = _multiply(*first, *other, addend, gate, relu, keep_gate, keep_moment_sums, tiles)
    return Product(y, *map(_unless_empty, extras))
