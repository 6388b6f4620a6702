"""The flat buffers as rows of `ROW` numbers, for the optimizers that treat each tensor on its own.

Each tensor begins with a row, and is padded with zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import tile

ROW = 64
_ROW = tl.constexpr(ROW)


@triton.jit
def locate(rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, the places of their numbers, and which of those exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, row[:, None] * _ROW + tl.arange(0, _ROW)[None, :], row[:, None] < rows


def tiling(weights: Tensor) -> tuple[tuple[int], int, int]:
    """The grid, all rows, and the rows of one program."""
    rows, per_program = len(weights) // ROW, tile(on_gpu=32, interpreted=1 << 13)
    return (triton.cdiv(rows, per_program),), rows, per_program
