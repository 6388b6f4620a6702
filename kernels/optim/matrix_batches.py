"""The packing of Muon's matrices into a few batches, to orthogonalise them in few GPU launches.

A batch takes twelve matrix products, whatever its size, and a ResNet-50 has over twenty matrix
shapes. So tall matrices are transposed, and small ones are padded with zeros to share a larger
one's batch. Zero rows and columns stay zero in every iteration, and change nothing else.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import launch, operator
from mocofast.kernels.optim.newton_schulz import LEAST_NORM, iterate_

Shape = tuple[int, int]

# A batch's rows and columns are padded to multiples of this, which also suits the tensor cores.
_TILE = 64
# The assumed overhead of one batch's launches, expressed as FLOPs: 12 launches of 3 microseconds
# each, at 550 TFLOP/s.
FLOPS_A_BATCH = 2e10
_LEAST_NORM = tl.constexpr(LEAST_NORM)


class MatrixBatches(NamedTuple):
    """The layout that packs Muon's matrices into a few batches of equally shaped, padded matrices.

    The batches lie one after another in a flat buffer.
    """

    shapes: list[tuple[int, int, int]]  # Each batch's number of matrices, rows and columns.
    spans: list[slice]  # Where each matrix lies in the optimizer's flat buffers.
    # [matrices, 5]: each matrix's offset in the optimizer's buffers, its rows and its columns
    # there, its offset in the batches' buffer, and its batch's number of columns.
    matrices: Tensor
    # [tiles, 3]: each tile's matrix index, and its first row and column in the padded matrix.
    tiles: Tensor

    @classmethod
    def of(cls, starts: Mapping[Shape, Sequence[int]], device: torch.device) -> "MatrixBatches":
        """Group the matrices into batches, and return that layout with its tables on `device`.

        `starts` maps each matrix shape to the offsets of such matrices in the optimizer's buffers.
        """
        shapes, matrices, tiles, end = [], list[tuple[int, ...]](), [], 0
        for members in _merged([[shape] * len(starts[shape]) for shape in starts]):
            rows, columns = _padded_shape(members)
            shapes.append((len(members), rows, columns))
            corners = [(y, x) for y in range(0, rows, _TILE) for x in range(0, columns, _TILE)]
            for shape in dict.fromkeys(members):
                for start in starts[shape]:
                    tiles += [(len(matrices), *corner) for corner in corners]
                    matrices.append((start, *shape, end, columns))
                    end += rows * columns
        spans = [slice(start, start + rows * columns) for start, rows, columns, *_ in matrices]
        tables = torch.tensor(matrices, dtype=torch.int64), torch.tensor(tiles, dtype=torch.int32)
        return cls(shapes, spans, *(table.to(device) for table in tables))


def _merged(batches: list[list[Shape]]) -> list[list[Shape]]:
    """Return the batches of matrix shapes, merged greedily while that lowers the estimated cost.

    Each round joins the two batches that save most. A merge saves launches, but adds padding.
    """

    def flops(members: list[Shape]) -> float:
        rows, columns = _padded_shape(members)
        return FLOPS_A_BATCH + len(members) * 8 * rows**2 * (2 * columns + rows)

    def gain(pair: tuple[list[Shape], list[Shape]]) -> float:
        return flops(pair[0]) + flops(pair[1]) - flops(pair[0] + pair[1])

    while len(batches) > 1 and gain(pair := max(combinations(batches, 2), key=gain)) > 0:
        batches = [*(each for each in batches if each not in pair), pair[0] + pair[1]]
    return batches


def _padded_shape(members: list[Shape]) -> Shape:
    rows, columns = max(map(min, members)), max(map(max, members))
    return -(-rows // _TILE) * _TILE, -(-columns // _TILE) * _TILE


def orthogonalise_in_batches_(
    directions: Tensor, batches: MatrixBatches, dtype: torch.dtype
) -> None:
    """Orthogonalise each matrix in the flat buffer `directions` in place, a batch at a time.

    A matrix with the SVD U S V^T becomes approximately sqrt(max(1, rows / columns)) U V^T.
    """
    if not batches.spans:
        return
    packed = pack(directions, batches, dtype)
    sizes = [count * rows * columns for count, rows, columns in batches.shapes]
    for batch, shape in zip(packed.split(sizes), batches.shapes, strict=True):
        iterate_(batch.view(shape))
    unpack_(directions, packed, batches)


def pack(directions: Tensor, batches: MatrixBatches, dtype: torch.dtype) -> Tensor:
    """Copy the matrices in `directions` into a new flat buffer of zero-padded batches, in `dtype`.

    Each matrix is scaled to a Frobenius norm of 1, and tall ones are transposed.
    """
    norms = torch.stack(torch._foreach_norm([directions[span] for span in batches.spans]))
    packed: Tensor = _muon_pack(directions, norms, batches.matrices, batches.tiles, dtype)
    return packed


def unpack_(directions: Tensor, packed: Tensor, batches: MatrixBatches) -> None:
    """Copy each matrix from the padded batches in `packed` back to its place in `directions`.

    A tall matrix is transposed back, and scaled by sqrt(rows / columns).
    """
    _muon_unpack(directions, packed, batches.matrices, batches.tiles)


@triton.jit
def _locate_tile(
    matrices_ptr: tl.tensor, tiles_ptr: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Look up which tile of which matrix this program packs or unpacks.

    Return the matrix's index, its offset in the optimizer's buffers, and its numbers of rows and
    columns. Then come the tile's row and column indices in the padded matrix, and its elements'
    offsets in the batches' buffer.
    """
    tile = tiles_ptr + 3 * tl.program_id(0)
    number = tl.load(tile)
    y, x = tl.load(tile + 1) + tl.arange(0, TILE), tl.load(tile + 2) + tl.arange(0, TILE)
    matrix = matrices_ptr + 5 * number
    start, rows, columns = tl.load(matrix), tl.load(matrix + 1), tl.load(matrix + 2)
    row_starts = tl.load(matrix + 3) + y * tl.load(matrix + 4) + tl.load(tile + 2)
    in_batch = tl.multiple_of(row_starts[:, None] + tl.arange(0, TILE)[None, :], [1, TILE])
    return number, start, rows, columns, y[:, None], x[None, :], in_batch


@triton.jit
def muon_pack_kernel(
    directions_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Copy one tile of a matrix M from `directions` into its padded batch in `packed`, as M / |M|.

    M is transposed if it has more rows than columns. The padding around it is filled with zeros.
    """
    number, start, rows, columns, y, x, in_batch = _locate_tile(matrices_ptr, tiles_ptr, TILE)
    # There are two branches so that the compiler knows along which axis the loads are contiguous.
    if rows > columns:
        at, inside = start + x * columns + y, (x < rows) & (y < columns)
        values = tl.load(directions_ptr + at, mask=inside, other=0.0)
    else:
        at, inside = start + y * columns + x, (y < rows) & (x < columns)
        values = tl.load(directions_ptr + at, mask=inside, other=0.0)
    tl.store(packed_ptr + in_batch, values / tl.maximum(tl.load(norms_ptr + number), _LEAST_NORM))


@triton.jit
def muon_unpack_kernel(
    directions_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Copy one tile of a matrix from its padded batch in `packed` back to `directions`.

    A matrix with more rows than columns is transposed back, and scaled by sqrt(rows / columns).
    """
    _, start, rows, columns, y, x, in_batch = _locate_tile(matrices_ptr, tiles_ptr, TILE)
    values = tl.load(packed_ptr + in_batch).to(tl.float32)
    if rows > columns:
        scale = tl.sqrt(rows.to(tl.float32) / columns.to(tl.float32))
        at, inside = start + x * columns + y, (x < rows) & (y < columns)
        tl.store(directions_ptr + at, scale * values, mask=inside)
    else:
        at, inside = start + y * columns + x, (y < rows) & (x < columns)
        tl.store(directions_ptr + at, values, mask=inside)


@operator()
def _muon_pack(
    directions: Tensor, norms: Tensor, matrices: Tensor, tiles: Tensor, dtype: torch.dtype
) -> Tensor:
    packed = directions.new_empty(len(tiles) * _TILE**2, dtype=dtype)
    launch(
        muon_pack_kernel, (len(tiles),),
        directions, norms, matrices, tiles, packed, TILE=_TILE, num_warps=8,
    )  # fmt: skip
    return packed


@operator(mutates=["directions"])
def _muon_unpack(directions: Tensor, packed: Tensor, matrices: Tensor, tiles: Tensor) -> None:
    launch(
        muon_unpack_kernel, (len(tiles),),
        directions, packed, matrices, tiles, TILE=_TILE, num_warps=8,
    )  # fmt: skip
