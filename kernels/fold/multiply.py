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
from mocofast.kernels.fold.tiles import DEFAULT_TILES, TILE_SHAPES, add_product, block, load_block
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
    a bit for each y > 0. `sums` `[groups, row blocks, 2, columns]` receives sum(y) and sum(y^2).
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

    y = y.to(y_ptr.dtype.element_ty)
    if RELU:
        y = tl.where(y.to(tl.float32) < 0, tl.zeros_like(y), y)
    if gate_ptr is not None:
        y = through_gate(gate_ptr, y.to(tl.float32), group, row_block, first_column, rows, columns)
    tl.store(y_ptr + at, y, mask=inside)
    if new_gate_ptr is not None:
        store_gate(new_gate_ptr, y.to(tl.float32), group, row_block, first_column, rows, columns)
    if sums_ptr is not None:
        stored = tl.where(inside, y.to(tl.float32), 0.0)
        slot = group * tl.cdiv(rows, BLOCK_R) + row_block
        store_pair(sums_ptr, slot, column, columns, tl.sum(stored, 0), tl.sum(stored * stored, 0))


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
    keep_sums: bool,
    tiles: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if rows is not None and matrix is not None:
        y = rows.new_empty((*rows.shape[:2], matrix.shape[-1]))
    else:
        assert addend is not None
        y = torch.empty_like(addend)
    groups, row_count, columns = y.shape
    inner = sum(each.shape[2] for each in (rows, other_rows) if each is not None)

    shape = TILE_SHAPES[tiles]
    # fp32 takes twice the shared memory, and registers for the parts of each number.
    if y.itemsize == 4:
        shape = shape._replace(rows=64, columns=64, inner=32, warps=4)
    block_rows = block(row_count, shape.rows, interpreted=1024)
    block_columns = block(columns, shape.columns)
    row_blocks = triton.cdiv(row_count, block_rows)
    new_gate = y.new_empty(y.numel() // 8 if keep_gate else 0, dtype=torch.uint8)
    sums = y.new_empty((groups, row_blocks, 2, columns) if keep_sums else 0, dtype=torch.float32)
    launch(
        multiply_kernel, (row_blocks * triton.cdiv(columns, block_columns), groups),
        y, new_gate if keep_gate else None, sums if keep_sums else None,
        *_term_arguments(rows, matrix, affine),
        *_term_arguments(other_rows, other_matrix, other_affine),
        addend, gate, row_count, columns,
        TRANSPOSED=matrix is not None and not matrix.is_contiguous(), RELU=relu,
        BLOCK_R=block_rows, BLOCK_C=block_columns, BLOCK_K=block(inner, shape.inner),
        num_warps=shape.warps, num_stages=shape.stages, flops=2 * y.numel() * inner,
    )  # fmt: skip
    return y, new_gate, sums


def multiply(
    terms: Sequence[Term],
    addend: Tensor | None = None,
    *,
    relu: bool = False,
    keep_gate: bool = False,
    gate: Tensor | None = None,
    keep_sums: bool = False,
    tiles: str = DEFAULT_TILES,
) -> Product:
    """At most two terms. Their matrices are either both dense, or both transposes of dense ones."""
    first, other, *_ = *terms, (None, None, None), (None, None, None)
    y, new_gate, sums = _multiply(*first, *other, addend, gate, relu, keep_gate, keep_sums, tiles)
    return Product(y, new_gate if keep_gate else None, sums if keep_sums else None)
