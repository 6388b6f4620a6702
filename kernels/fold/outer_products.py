"""The Triton kernel for `left.T @ right`, a product that sums over all pixels of a BN group.

It implements `outer_products` of `algebra.py`, which also returns the column sums of `left`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.fold.algebra import Sums
from mocofast.kernels.fold.tiles import TileShape, add_product, block, load_block, store_block
from mocofast.kernels.launch import MULTIPROCESSORS, launch, loop_bound, operator, tile

# Tensor cores round their running sum toward zero, so a sum's error grows with its length.
_MOST_ROWS_IN_A_SUM = 4096
_PROGRAMS_WANTED = 2 * MULTIPROCESSORS
_SUM_COLUMNS = tl.constexpr(16)  # The fewest columns that a product on tensor cores can have.


@triton.jit
def outer_products_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    products_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    LEFTS: tl.constexpr,
    RIGHTS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_LEFT: tl.constexpr,
    BLOCK_RIGHT: tl.constexpr,
) -> None:
    """Compute `left.T @ right` and the column sums of `left`, over one split of a BN group's rows.

    `left` is `[groups, rows, LEFTS]`. `right` is `[groups, rows, RIGHTS]`, and defaults to `left`.
    `products` is `[groups, splits, LEFTS, RIGHTS]`, and `sums` is `[groups, splits, LEFTS]`.
    """
    # Programs that read the same rows are neighbours, and so share them in the cache.
    right_block = tl.program_id(0) % tl.cdiv(RIGHTS, BLOCK_RIGHT)
    left_block = tl.program_id(0) // tl.cdiv(RIGHTS, BLOCK_RIGHT)
    split, group = tl.program_id(1), tl.program_id(2).to(tl.int64)
    left_column = left_block * BLOCK_LEFT + tl.arange(0, BLOCK_LEFT)
    right_column = right_block * BLOCK_RIGHT + tl.arange(0, BLOCK_RIGHT)
    first_row = split * steps * BLOCK_R
    left_at = left_ptr + (group * rows + first_row) * LEFTS
    right_at = left_at if right_ptr is None else right_ptr + (group * rows + first_row) * RIGHTS

    products = tl.zeros([BLOCK_LEFT, BLOCK_RIGHT], tl.float32)
    # The column sums are computed as a product with ones, so `left` can stay in shared memory.
    sums = tl.zeros([BLOCK_LEFT, _SUM_COLUMNS], tl.float32)
    ones = tl.full([BLOCK_R, _SUM_COLUMNS], 1.0, tl.float32).to(left_ptr.dtype.element_ty)
    for step in range(steps):
        row = step * BLOCK_R + tl.arange(0, BLOCK_R)
        left = tl.trans(load_block(left_at, row, left_column, rows - first_row, LEFTS))
        right = load_block(right_at, row, right_column, rows - first_row, RIGHTS)
        products = add_product(products, left, right)
        sums = add_product(sums, left, ones)

    slot = group * tl.num_programs(1) + split
    products_at = products_ptr + slot * LEFTS * RIGHTS
    store_block(products_at, left_column, right_column, LEFTS, RIGHTS, products)
    if right_block == 0:
        # All columns of `sums` are equal, so only the first is stored.
        store_block(
            sums_ptr + slot * LEFTS, left_column, tl.arange(0, _SUM_COLUMNS), LEFTS, 1, sums
        )


def _tile_shape(lefts: int, rights: int, dtype: torch.dtype) -> TileShape:
    if dtype == torch.float32:  # fp32 takes twice the shared memory, and three times the products.
        return TileShape(64, 64, 32, warps=4, stages=3)
    # With more than 32 rows in a step, a full 128 x 128 tile spills registers on sm_80.
    if min(lefts, rights) > 64:
        return TileShape(128, 128, 32, warps=8, stages=4)
    return TileShape(128, 128, 64, warps=8 if lefts > 64 else 4, stages=3)


@operator()
def _outer_products(left: Tensor, right: Tensor | None) -> tuple[Tensor, Tensor]:
    groups, rows, lefts = left.shape
    rights = lefts if right is None else right.shape[2]
    shape = _tile_shape(lefts, rights, left.dtype)
    block_left, block_right = block(lefts, shape.rows), block(rights, shape.columns)
    block_rows, right_blocks = block(rows, shape.inner), triton.cdiv(rights, block_right)
    blocks = triton.cdiv(lefts, block_left) * right_blocks
    splits_wanted = max(1, tile(_PROGRAMS_WANTED, interpreted=4) // (blocks * groups))
    steps = min(triton.cdiv(rows, splits_wanted * block_rows), _MOST_ROWS_IN_A_SUM // block_rows)
    splits = triton.cdiv(rows, steps * block_rows)
    products = left.new_empty((groups, splits, lefts, rights), dtype=torch.float32)
    sums = products.new_empty((groups, splits, lefts))
    launch(
        outer_products_kernel, (blocks, splits, groups),
        left, right, products, sums, loop_bound(steps), rows, LEFTS=lefts, RIGHTS=rights,
        BLOCK_R=block_rows, BLOCK_LEFT=block_left, BLOCK_RIGHT=block_right,
        num_stages=shape.stages, **shape.options,
        flops=2 * groups * rows * lefts * (rights + _SUM_COLUMNS.value * right_blocks),
    )  # fmt: skip
    return products, sums


def outer_products(left: Tensor, right: Tensor | None = None) -> Sums:
    return Sums(*_outer_products(left, right))
