"""Helpers that index an optimizer's flat buffers as rows of `ROW` numbers.

LARS and Muon need this, because they treat each parameter tensor separately. Every tensor starts at
the beginning of a row and is padded with zeros, so a row belongs to only one tensor.
"""

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import tile

ROW = 64
_ROW = tl.constexpr(ROW)


@triton.jit
def locate(rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's row indices, their elements' flat offsets, and a mask of valid rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, row[:, None] * _ROW + tl.arange(0, _ROW)[None, :], row[:, None] < rows


def tiling(weights: Tensor) -> tuple[tuple[int], int, int]:
    """Return the launch grid for a flat buffer, its number of rows, and the rows per program."""
    rows, per_program = len(weights) // ROW, tile(on_gpu=32, interpreted=1 << 13)
    return (triton.cdiv(rows, per_program),), rows, per_program
