"""`outer_products` of `algebra.py` in Triton: a product that sums over a group's many rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.fold.tiles import add_product, block, load_block, store_block
from mocofast.kernels.launch import MULTIPROCESSORS, launch, loop_bound, operator, tile

# Tensor cores round their running sum toward zero, so its error grows with its length.
_MOST_ROWS_IN_A_SUM = 4096
_SUM_COLUMNS = tl.constexpr(16)  # The narrowest product that tensor cores compute.


@triton.jit
def outer_products_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    products_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_LEFT: tl.constexpr,
    BLOCK_RIGHT: tl.constexpr,
) -> None:
    """products = left' right and sums = colsum(left), over one split of a group's rows.

    `left` is `[groups, rows, lefts]`, and `right` is `[groups, rows, rights]` or else `left`.
    The results are `[groups, splits, lefts, rights]` and `[groups, splits, lefts]`.
    """
    # Programs that read the same rows are neighbours, and so share them in the cache.
    right_block = tl.program_id(0) % tl.cdiv(rights, BLOCK_RIGHT)
    left_block = tl.program_id(0) // tl.cdiv(rights, BLOCK_RIGHT)
    split, group = tl.program_id(1), tl.program_id(2).to(tl.int64)
    left_column = left_block * BLOCK_LEFT + tl.arange(0, BLOCK_LEFT)
    right_column = right_block * BLOCK_RIGHT + tl.arange(0, BLOCK_RIGHT)
    first_row = split * steps * BLOCK_R
    left_at = left_ptr + (group * rows + first_row) * lefts
    right_at = left_at if right_ptr is None else right_ptr + (group * rows + first_row) * rights

    products = tl.zeros([BLOCK_LEFT, BLOCK_RIGHT], tl.float32)
    # A product with ones gives the sums, and `left` need never leave shared memory.
    sums = tl.zeros([BLOCK_LEFT, _SUM_COLUMNS], tl.float32)
    ones = tl.full([BLOCK_R, _SUM_COLUMNS], 1.0, tl.float32).to(left_ptr.dtype.element_ty)
    for step in range(steps):
        row = step * BLOCK_R + tl.arange(0, BLOCK_R)
        left = tl.trans(load_block(left_at, row, left_column, rows - first_row, lefts))
        right = load_block(right_at, row, right_column, rows - first_row, rights)
        products = add_product(products, left, right)
        sums = add_product(sums, left, ones)

    slot = group * tl.num_programs(1) + split
    products_at = products_ptr + slot * lefts * rights
    store_block(products_at, left_column, right_column, lefts, rights, products)
    if right_block == 0:
        # All its columns are the same, and the first is stored.
        store_block(
            sums_ptr + slot * lefts, left_column, tl.arange(0, _SUM_COLUMNS), lefts, 1, sums
        )


@operator()
def _partial_outer_products(left: Tensor, right: Tensor | None) -> tuple[Tensor, Tensor]:
    groups, rows, lefts = left.shape
    rights = lefts if right is None else right.shape[2]
    # fp32 takes twice the shared memory, and three times the products.
    side, block_rows = (128, 64) if left.itemsize == 2 else (64, 32)
    block_left, block_right = block(lefts, side), block(rights, side)
    block_rows = block(rows, block_rows)
    blocks = triton.cdiv(lefts, block_left) * triton.cdiv(rights, block_right)
    splits_wanted = max(1, tile(2 * MULTIPROCESSORS, interpreted=4) // (blocks * groups))
    steps = min(triton.cdiv(rows, splits_wanted * block_rows), _MOST_ROWS_IN_A_SUM // block_rows)
    splits = triton.cdiv(rows, steps * block_rows)
    products = left.new_empty((groups, splits, lefts, rights), dtype=torch.float32)
    sums = products.new_empty((groups, splits, lefts))
    launch(
        outer_products_kernel, (blocks, splits, groups),
        left, right, products, sums, loop_bound(steps), rows, lefts, rights,
        BLOCK_R=block_rows, BLOCK_LEFT=block_left, BLOCK_RIGHT=block_right,
        num_warps=8 if block_left == 128 else 4, num_stages=3,
        maxnreg_on_sm_100=255,  # Left to itself, Triton 3.6 spills there.
        flops=2 * groups * rows * lefts * (rights + _SUM_COLUMNS.value * triton.cdiv(rights, side)),
    )  # fmt: skip
    return products, sums


def outer_products(left: Tensor, right: Tensor | None = None) -> tuple[Tensor, Tensor]:
    products, sums = _partial_outer_products(left, right)
    return products.sum(1), sums.sum(1)
