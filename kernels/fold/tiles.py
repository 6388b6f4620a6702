"""What the fold's matrix kernels share: their tile shapes, and one step of a product."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import tile

_INTERPRETED = tl.constexpr(INTERPRETED)


class TileShape(NamedTuple):
    """Of a product's result, and of the dimension that it sums over."""

    rows: int
    columns: int
    inner: int
    warps: int
    stages: int


# The first is the default. The tuner tries the others.
TILE_SHAPES = {
    "128 x 64": TileShape(128, 64, 64, warps=8, stages=3),
    "128 x 64, 4 warps": TileShape(128, 64, 64, warps=4, stages=3),
    "128 x 128": TileShape(128, 128, 32, warps=8, stages=4),
    "64 x 128": TileShape(64, 128, 64, warps=4, stages=3),
}
DEFAULT_TILES = next(iter(TILE_SHAPES))


def block(size: int, on_gpu: int, interpreted: int = 512) -> int:
    """The side of a tile along a dimension of `size`. Hopper's matrix instruction needs 64."""
    return min(tile(on_gpu, interpreted), max(64, triton.next_power_of_2(size)))


def fitted_tiles(name: str, rows: int, columns: int, dtype: torch.dtype) -> TileShape:
    shape = TILE_SHAPES[name]
    if dtype == torch.float32:  # It takes twice the shared memory, and registers for its parts.
        shape = TileShape(64, 64, 32, warps=4, stages=shape.stages)
    return shape._replace(rows=block(rows, shape.rows, 1024), columns=block(columns, shape.columns))


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """total + left @ right on tensor cores. Three TF32 passes keep the precision of fp32."""
    if _INTERPRETED:  # Its bf16 product is silently wrong.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def load_block(
    pointer: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Those rows and columns of a dense `[rows, columns]` matrix, with zeros past its edges."""
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(pointer + (row[:, None] * columns + column[None, :]), mask=inside, other=0.0)


@triton.jit
def store_block(
    pointer: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
) -> None:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(pointer + (row[:, None] * columns + column[None, :]), values, mask=inside)
