"""Helpers shared by the folded BatchNorm's matrix kernels: tile sizes, loads, stores, products."""

from typing import NamedTuple

import triton
import triton.language as tl

from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import tile

_INTERPRETED = tl.constexpr(INTERPRETED)


class TileShape(NamedTuple):
    """The tile sizes and launch settings of a Triton matrix product.

    `rows` and `columns` are the size of the result's tile. `inner` is the block size along the
    dimension that is summed over.
    """

    rows: int
    columns: int
    inner: int
    warps: int
    stages: int
    steps: int = 1  # The largest number of row blocks that one program processes in turn.

    @property
    def options(self) -> dict[str, int]:
        """The Triton launch options for this tile: the warp count and each thread's registers.

        Two blocks of eight warps fit on a multiprocessor only with at most 128 registers a thread.
        """
        registers = 128 if self.warps == 8 else 255
        # Smaller GPUs have shared memory for only one block, so the limit gains nothing there. On
        # sm_100, a limit of 128 would make the kernel spill registers.
        unlimited = {f"maxnreg_on_sm_{arch}": 255 for arch in (86, 89, 100, 120)}
        return {"num_warps": self.warps, "maxnreg": registers, **unlimited}


def block(size: int, on_gpu: int, interpreted: int = 512) -> int:
    """Return the tile length for a dimension of `size` elements.

    The length is `size` rounded up to a power of two and to at least 64, which Hopper's matrix
    instruction needs. It is then capped at `on_gpu`, or at `interpreted` under Triton's
    interpreter.
    """
    return min(tile(on_gpu, interpreted), max(64, triton.next_power_of_2(size)))


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return `total + left @ right`, computed on tensor cores.

    fp32 operands are multiplied in three TF32 passes, which keeps the precision of fp32.
    """
    if _INTERPRETED:  # The interpreter's bf16 product is silently wrong.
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
    """Load the block at indices `row` and `column` of a dense `[rows, columns]` matrix.

    Positions past the matrix's edges read as zero.
    """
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
    """Return each pixel's index after subsampling by 2 in y and x, and the number of pixels kept.

    `row` indexes the `rows` pixels of a flattened stack of HEIGHT x WIDTH images. A pixel that the
    subsampling drops gets an index past the end.
    """
    HALF_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    HALF_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    sample, y, x = row // (HEIGHT * WIDTH), row // WIDTH % HEIGHT, row % WIDTH
    count = rows // (HEIGHT * WIDTH) * HALF_HEIGHT * HALF_WIDTH
    place = (sample * HALF_HEIGHT + y // 2) * HALF_WIDTH + x // 2
    return tl.where((y | x) % 2 == 0, place, count), count
