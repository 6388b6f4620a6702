"""The fold's Triton kernel for multiplying large activations by small matrices.

The work around the ReLU, forward and backward, is fused into the kernel as epilogues. It implements
`multiply` and `output_gradient` of `algebra.py`, and each of the two products in `block_output`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import load_pair, locate, store_pair
from mocofast.kernels.fold.algebra import Halved, Term
from mocofast.kernels.fold.gate import load_gate, new_gate, store_gate, through_gate
from mocofast.kernels.fold.tiles import (
    TileShape,
    add_product,
    block,
    load_block,
    store_block,
    subsampled,
)
from mocofast.kernels.launch import MULTIPROCESSORS, launch, loop_bound, operator, tile

_PROGRAMS_WANTED = 6 * MULTIPROCESSORS


@triton.jit
def _load_matrix(
    matrix_at: tl.tensor,
    k: tl.tensor,
    column: tl.tensor,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        return tl.trans(load_block(matrix_at, column, k, COLUMNS, INNER))
    else:
        return load_block(matrix_at, k, column, INNER, COLUMNS)


@triton.jit
def _add_term(
    total: tl.tensor,
    rows_at: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return `total` plus one tile of the product of the activations at `rows_at` with `matrix`.

    If INNER <= BLOCK_K, `matrix` is the block of values, already loaded. Otherwise it is a pointer.
    """
    if INNER <= BLOCK_K:
        left = load_block(rows_at, row, tl.arange(0, BLOCK_K), rows, INNER)
        total = add_product(total, left, matrix)
    else:
        for first in tl.range(0, INNER, BLOCK_K, num_stages=STAGES):
            k = first + tl.arange(0, BLOCK_K)
            right = _load_matrix(matrix, k, column, INNER, COLUMNS, TRANSPOSED)
            total = add_product(total, load_block(rows_at, row, k, rows, INNER), right)
    return total


@triton.jit
def multiply_kernel(
    y_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    other_rows_ptr: tl.tensor,
    other_matrix_ptr: tl.tensor,
    other_affine_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    INNER: tl.constexpr,
    OTHER_INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BY_GROUP: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ROW_STAGES: tl.constexpr,
) -> None:
    """Compute a sum of up to two matrix products and an addend, followed by a fused epilogue.

        y = term + other term + addend, where a term is (rows @ matrix) * scale + shift

    `y` is `[groups, rows, COLUMNS]`, and any part of the sum may be absent. A program takes `steps`
    blocks of rows in turn, so it loads its small operands once, and reduces its sums once. `gate`
    is the ReLU's bit mask.

    | EPILOGUE   | y is then                   | also written                                     |
    | "relu"     | put through a ReLU          | its `gate`; every second pixel of y, to `skip`   |
    | "gradient" | masked by the `gate`        | `sums`: sum(y), before y is rounded              |
    | "moments"  | left as it is               | `sums`: sum(y) and sum(y^2), after y is rounded  |

    If HEIGHT and WIDTH are not 0, the "gradient" epilogue's addend holds only every second pixel.
    """
    group, split, first_column = locate(COLUMNS, BLOCK_C)
    column, k = first_column + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_K)
    if rows_ptr is not None:
        matrix = matrix_ptr + group * (BY_GROUP * INNER * COLUMNS)
        if INNER <= BLOCK_K:
            matrix = _load_matrix(matrix, k, column, INNER, COLUMNS, TRANSPOSED)
    if other_rows_ptr is not None:
        other_matrix = other_matrix_ptr + group * (BY_GROUP * OTHER_INNER * COLUMNS)
        if OTHER_INNER <= BLOCK_K:
            other_matrix = _load_matrix(other_matrix, k, column, OTHER_INNER, COLUMNS, TRANSPOSED)
    zeros = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    sums, squares = zeros, zeros
    # Offsets are relative to this program's first row, so they fit in 32 bits.
    first_row = split * steps * BLOCK_R
    start, remaining = group * rows + first_row, rows - first_row

    for step in tl.range(steps, num_stages=ROW_STAGES):
        row = step * BLOCK_R + tl.arange(0, BLOCK_R)
        if HEIGHT:
            place, places = subsampled(first_row + row, HEIGHT, WIDTH, rows)
        # The gate and the addend are loaded first, so that they arrive while the products run.
        if EPILOGUE == "gradient":
            words = load_gate(
                gate_ptr, group, first_row + row, first_column, rows, COLUMNS, BLOCK_C
            )
        if EPILOGUE == "gradient" and HEIGHT:
            addend_at = addend_ptr + group * places * COLUMNS
            addend = load_block(addend_at, place, column, places, COLUMNS)
        elif addend_ptr is not None:
            addend = load_block(addend_ptr + start * COLUMNS, row, column, remaining, COLUMNS)

        y = zeros
        if rows_ptr is not None:
            y = _add_term(
                y, rows_ptr + start * INNER, matrix, row, column, remaining,
                INNER, COLUMNS, TRANSPOSED, BLOCK_K, STAGES,
            )  # fmt: skip
        if affine_ptr is not None:
            scale, shift = load_pair(affine_ptr, group, column[None, :], COLUMNS)
            y = y * scale + shift
        if other_rows_ptr is not None:
            # If the second term has no scale, it accumulates into y and needs no extra registers.
            other = _add_term(
                y if other_affine_ptr is None else zeros, other_rows_ptr + start * OTHER_INNER,
                other_matrix, row, column, remaining, OTHER_INNER, COLUMNS, TRANSPOSED, BLOCK_K,
                STAGES,
            )  # fmt: skip
            if other_affine_ptr is not None:
                scale, shift = load_pair(other_affine_ptr, group, column[None, :], COLUMNS)
                other = other * scale + (shift + y)
            y = other
        if addend_ptr is not None:
            y += addend.to(tl.float32)

        if EPILOGUE == "relu":
            y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
            if gate_ptr is not None:
                store_gate(gate_ptr, y, group, first_row + row, first_column, rows, COLUMNS)
        if EPILOGUE == "gradient":
            y = through_gate(words, y)
            sums += y
        y = y.to(y_ptr.dtype.element_ty)
        store_block(y_ptr + start * COLUMNS, row, column, remaining, COLUMNS, y)
        if skip_ptr is not None:
            store_block(skip_ptr + group * places * COLUMNS, place, column, places, COLUMNS, y)
        # Rows past the end are zeros, since this epilogue has no shift, so the sums need no mask.
        if EPILOGUE == "moments":
            sums += y.to(tl.float32)
            squares += y.to(tl.float32) * y.to(tl.float32)

    slot = group * tl.cdiv(rows, steps * BLOCK_R) + split
    if EPILOGUE == "gradient":
        tl.store(sums_ptr + slot * COLUMNS + column, tl.sum(sums, 0), mask=column < COLUMNS)
    if EPILOGUE == "moments":
        store_pair(sums_ptr, slot, column, COLUMNS, tl.sum(sums, 0), tl.sum(squares, 0))


def _tile_shape(epilogue: str, inners: list[int], columns: int, dtype: torch.dtype) -> TileShape:
    # fp32 takes twice the shared memory, and extra registers for its TF32 parts.
    if dtype == torch.float32:
        return TileShape(64, 64, 32, warps=4, stages=3)
    if sum(inners) <= 128:  # The matrix stays in shared memory, and the rows stream past it.
        return TileShape(64, 64, 128, warps=4, stages=3, steps=16)
    # The remaining shapes are the largest tiles that fit two blocks on a multiprocessor, and do not
    # spill registers on sm_80.
    if epilogue in ("relu", "gradient"):  # An addend, or a second term's product, needs registers.
        return TileShape(128, 64, 32 if all(inners) else 64, warps=8, stages=3 + all(inners))
    if not all(inners) or columns <= 64:
        return TileShape(128, 128, 64, warps=8, stages=3)
    if columns <= 256:
        return TileShape(128, 128, 32, warps=8, stages=4)
    return TileShape(64, 128, 64, warps=4, stages=3)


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
    halved: list[int],
    epilogue: str,
    keep_gate: bool,
) -> list[Tensor]:
    """Launch `multiply_kernel`, which adds up to two matrix products and `addend`.

    Return `[y, skip, gate, sums]`: the result, every second pixel of it, the ReLU's bit mask, and
    the result's partial column sums. Outputs that the `epilogue` and options do not write are
    empty.
    """
    if rows is not None and matrix is not None:
        y = rows.new_empty((*rows.shape[:2], matrix.shape[-1]))
    else:
        assert addend is not None
        y = torch.empty_like(addend)
    groups, row_count, columns = y.shape
    inners = [0 if each is None else each.shape[2] for each in (rows, other_rows)]
    shape = _tile_shape(epilogue, inners, columns, y.dtype)
    block_r, block_c = block(row_count, shape.rows, 1024), block(columns, shape.columns)
    block_k = block(max(inners), shape.inner)
    row_blocks, column_blocks = triton.cdiv(row_count, block_r), triton.cdiv(columns, block_c)
    tiles = groups * row_blocks * column_blocks
    steps = max(1, min(shape.steps, row_blocks, tiles // tile(_PROGRAMS_WANTED, interpreted=4)))
    splits = triton.cdiv(row_blocks, steps)

    skip = new_skip(y, y.shape, halved if epilogue == "relu" else [])
    kept_gate = new_gate(y, groups if keep_gate else 0, row_count, columns)
    sizes = {"gradient": (groups * splits, columns), "moments": (groups, splits, 2, columns)}
    sums = y.new_empty(sizes.get(epilogue, 0), dtype=torch.float32)
    height, width = halved or (0, 0)
    launch(
        multiply_kernel, (splits * column_blocks, groups),
        y, unless_empty(skip), kept_gate if keep_gate else gate, unless_empty(sums),
        rows, matrix, affine, other_rows, other_matrix, other_affine, addend,
        row_count, loop_bound(steps),
        INNER=inners[0], OTHER_INNER=inners[1], COLUMNS=columns, HEIGHT=height, WIDTH=width,
        EPILOGUE=epilogue, TRANSPOSED=matrix is not None and not matrix.is_contiguous(),
        BY_GROUP=matrix is not None and matrix.ndim == 3,
        BLOCK_R=block_r, BLOCK_C=block_c, BLOCK_K=block_k, STAGES=shape.stages,
        ROW_STAGES=shape.stages if max(inners) <= block_k else 1,
        **shape.options, flops=2 * y.numel() * sum(inners),
    )  # fmt: skip
    return [y, skip, kept_gate, sums]


def new_skip(like: Tensor, shape: Sequence[int], halved: Sequence[int]) -> Tensor:
    """Allocate a tensor for every second pixel, in y and x, of an activation of the given `shape`.

    `shape` is `[groups, rows, columns]`, with a row for each pixel. `halved` is the images' height
    and width before subsampling. If `halved` is empty, so is the returned tensor.
    """
    if not halved:
        return like.new_empty(0)
    (groups, rows, columns), (height, width) = shape, halved
    pixels = triton.cdiv(height, 2) * triton.cdiv(width, 2)
    return like.new_empty((groups, rows // (height * width) * pixels, columns))


def unless_empty(tensor: Tensor) -> Tensor | None:
    """Return `tensor`, or None if it has no elements.

    A torch operator cannot return None, so an empty tensor stands for an absent output.
    """
    return tensor if tensor.numel() else None


_Operands = tuple[Tensor | None, Tensor | None, Tensor | None]


def _two(terms: Sequence[Term]) -> tuple[*_Operands, *_Operands]:
    """Flatten up to two terms into six kernel arguments, with None for the parts of a missing term.

    Each term gives its rows, matrix and affine. The two matrices must either both be contiguous, or
    both be transposes of contiguous matrices.
    """
    padded: list[_Operands] = [*terms, (None, None, None), (None, None, None)]
    first, other = padded[:2]
    return *first, *other


def multiply(terms: Sequence[Term]) -> Tensor:
    return _multiply(*_two(terms), None, None, [], "none", False)[0]


def multiply_and_sum(term: Term) -> tuple[Tensor, Tensor]:
    """Return the matrix product `term`, and partial per-channel sums of it and of its squares.

    The BatchNorm that follows takes those sums as its `known_sums`, which saves it a pass.
    """
    y, *_, sums = _multiply(*_two([term]), None, None, [], "moments", False)
    return y, sums


def multiply_with_relu(
    terms: Sequence[Term], addend: Tensor | None, halved: Halved, keep_gate: bool
) -> list[Tensor]:
    """Compute y = relu(sum of the matrix products `terms` + addend), and return `[y, skip, gate]`.

    `skip` is every second pixel of y, and is empty unless `halved` is given. `gate` is the ReLU's
    bit mask, and is empty unless `keep_gate`.
    """
    return _multiply(*_two(terms), addend, None, [*(halved or ())], "relu", keep_gate)[:3]


def output_gradient(
    of_following: Term | None, skip_grad: Tensor, gate: Tensor, halved: Halved
) -> tuple[Tensor, Tensor]:
    terms = _two([of_following] if of_following else [])
    g, *_, sums = _multiply(*terms, skip_grad, gate, [*(halved or ())], "gradient", False)
    return g, sums
