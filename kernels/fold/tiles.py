"""What the fold's matrix kernels share: tiles, their addresses, and one step of a product."""

from typing import NamedTuple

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
    steps: int = 1  # The most blocks of rows that one program takes in turn.

    @property
    def options(self) -> dict[str, int]:
        """Two blocks of eight warps fit a multiprocessor only with 128 registers a thread."""
        registers = 128 if self.warps == 8 else 255
        # The smaller cards have shared memory for only one. On sm_100, 128 would make it spill.
        unlimited = {f"maxnreg_on_sm_{arch}": 255 for arch in (86, 89, 100, 120)}
        return {"num_warps": self.warps, "maxnreg": registers, **unlimited}


def block(size: int, on_gpu: int, interpreted: int = 512) -> int:
    """The side of a tile along a dimension of `size`. Hopper's matrix instruction needs 64."""
    return min(tile(on_gpu, interpreted), max(64, triton.next_power_of_2(size)))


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


@triton.jit
def subsampled(
    row: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's place among every second pixel of every second line, and how many those are.

    A pixel that is left out gets a place past the end.
    """
    HALF_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    HALF_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    sample, y, x = row // (HEIGHT * WIDTH), row // WIDTH % HEIGHT, row % WIDTH
    count = rows // (HEIGHT * WIDTH) * HALF_HEIGHT * HALF_WIDTH
    place = (sample * HALF_HEIGHT + y // 2) * HALF_WIDTH + x // 2
    return tl.where((y | x) % 2 == 0, place, count), count
