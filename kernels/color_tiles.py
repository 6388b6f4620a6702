"""What the colour kernels share: tiles with a halo, and a blur as two matrix products."""

from typing import Any

import triton
import triton.language as tl

from mocofast.kernels.color_reference import BLUR_RADIUS, SLOTS
from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import tile

PARTS = tl.constexpr(4)  # Of an image, each with its own sum for the contrast's mean.
_SLOTS, _HALO = map(tl.constexpr, (SLOTS, BLUR_RADIUS))


def tiling(height: int, width: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """How many tiles cover an image, and the kernel's constants."""
    side = tile(on_gpu=64, interpreted=128)
    core = side - 2 * BLUR_RADIUS
    constants = {"TILE": side, "OPERAND": tl.float32 if INTERPRETED else tl.float16}
    return (triton.cdiv(height, core), triton.cdiv(width, core)), constants


@triton.jit
def slot_of(program: tl.tensor, op: tl.constexpr) -> tl.tensor:
    """The last slot with that operation, or -1."""
    slots = tl.arange(0, 8)
    ops = tl.load(program + slots, mask=slots < _SLOTS, other=0.0)
    return tl.max(tl.where(ops == op, slots, -1))


@triton.jit
def _reflect(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A position outside the image, mirrored at its edge."""
    return tl.maximum(size - 1 - tl.abs(size - 1 - tl.abs(position)), 0)


@triton.jit
def locate_tile(
    height: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pixels that this program reads, those that it writes, and which of the latter it keeps.

    The tile has a halo as wide as the largest blur, which is computed but not stored.
    """
    lanes = tl.arange(0, TILE)
    y = tl.program_id(1) * (TILE - 2 * _HALO) - _HALO + lanes
    x = tl.program_id(2) * (TILE - 2 * _HALO) - _HALO + lanes
    source = _reflect(y, height)[:, None] * width + _reflect(x, width)[None, :]
    core = (lanes >= _HALO) & (lanes < TILE - _HALO)
    inside = (core & (y < height))[:, None] & (core & (x < width))[None, :]
    return source, y[:, None] * width + x[None, :], inside


@triton.jit
def blur_matrix(sigma: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """B[i, j] is a Gaussian of i - j."""
    lanes = tl.arange(0, TILE)
    reach, falloff = tl.ceil(3 * sigma), -0.5 / (sigma * sigma)
    taps = tl.abs(lanes - _HALO).to(tl.float32)
    norm = tl.sum(tl.where(taps <= reach, tl.exp(falloff * taps * taps), 0.0))
    gap = tl.abs(lanes[:, None] - lanes[None, :]).to(tl.float32)
    return tl.where(gap <= reach, tl.exp(falloff * gap * gap) / norm, 0.0)


@triton.jit
def blurred(plane: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """B @ plane @ B: along y and along x, on tensor cores."""
    return tl.dot(tl.dot(matrix, plane).to(matrix.dtype), matrix)


@triton.jit
def store_rounded(at: tl.tensor, plane: tl.tensor, mirror: tl.tensor, inside: tl.tensor) -> None:
    """Values above half of `mirror` are reflected there: 255 solarises, and 510 only clamps."""
    tl.store(at, (tl.minimum(plane, mirror - plane) + 0.5).to(tl.uint8), mask=inside)
