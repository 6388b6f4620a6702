"""The colour programs for any number of bands but RGB's three, in the two passes of `color.py`.

Brightness and contrast scale every band alike, and greyscale gives each the bands' mean.
Saturation and hue mean nothing here, so a program has neither.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.color_reference import PROGRAM_LENGTH, SIGMA, SLOTS, SOLARIZE, ColorOp
from mocofast.kernels.color_tiles import (
    PARTS,
    blur_matrix,
    blurred,
    locate_tile,
    slot_of,
    store_rounded,
    tiling,
)
from mocofast.kernels.launch import launch, operator, tile

_SLOTS, _LENGTH, _SIGMA, _SOLARIZE = map(tl.constexpr, (SLOTS, PROGRAM_LENGTH, SIGMA, SOLARIZE))
_NONE, _BRIGHTNESS, _CONTRAST, _GREYSCALE, _ = (tl.constexpr(int(op)) for op in ColorOp)


@triton.jit
def _scaled(
    band: tl.tensor, program: tl.tensor, slot: tl.tensor, end: tl.tensor, mean: tl.tensor
) -> tl.tensor:
    """After the brightness and the contrast among these slots."""
    while slot < end:
        op, amount = tl.load(program + slot), tl.load(program + _SLOTS + slot)
        if op != _NONE:
            rest = tl.where(op == _CONTRAST, (1 - amount) * mean, 0.0)
            band = tl.clamp(amount * band + rest, 0.0, 255.0)
        slot += 1
    return band


@triton.jit
def _grey(
    at: tl.tensor, bands: tl.tensor, program: tl.tensor, end: tl.tensor, mean: tl.tensor
) -> tl.tensor:
    """The bands' mean at each of these pixels, after the first `end` slots."""
    grey_slot = slot_of(program, _GREYSCALE)
    grey_slot = tl.where((grey_slot < 0) | (grey_slot > end), end, grey_slot)
    total, band = tl.zeros(at.shape, tl.float32), 0
    while band < bands:
        total += _scaled(tl.load(at + band).to(tl.float32), program, 0 * end, grey_slot, mean)
        band += 1
    return _scaled(total / bands, program, grey_slot + 1, end, mean)


@triton.jit(do_not_specialize=["bands"])
def band_sum_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: tl.tensor,
    bands: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """sums[image, part] = the sum over a part of the pixels of their bands' mean.

    The pixels are taken as they will be when the program reaches its contrast slot.
    """
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    program = programs_ptr + image * _LENGTH
    contrast_slot = slot_of(program, _CONTRAST)
    total = tl.zeros([BLOCK], tl.float32)
    first = part * BLOCK
    while (first < pixels) & (contrast_slot >= 0):
        pixel = first + tl.arange(0, BLOCK)
        at = images_ptr + (image * pixels + pixel % pixels) * bands
        total += tl.where(pixel < pixels, _grey(at, bands, program, contrast_slot, 0.0), 0.0)
        first += PARTS * BLOCK
    tl.store(sums_ptr + image * PARTS + part, tl.sum(total))


@triton.jit(do_not_specialize=["bands"])
def band_color_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    result_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    bands: tl.tensor,
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """result = B @ program(images) @ B, on one tile of one band of `[N, H, W, bands]`."""
    image, band = (tl.program_id(0) // bands).to(tl.int64), tl.program_id(0) % bands
    program, start = programs_ptr + image * _LENGTH, image * height * width * bands
    source, at, inside = locate_tile(height, width, TILE)
    pixels = images_ptr + start + source * bands
    mean = tl.sum(tl.load(sums_ptr + image * PARTS + tl.arange(0, PARTS))) / (height * width)
    first, end = 0 * band, 0 * band + _SLOTS
    if slot_of(program, _GREYSCALE) >= 0:
        plane = _grey(pixels, bands, program, end, mean)
    else:
        plane = _scaled(tl.load(pixels + band).to(tl.float32), program, first, end, mean)
    sigma = tl.load(program + _SIGMA)
    if sigma > 0:
        plane = blurred(plane.to(OPERAND), blur_matrix(sigma, TILE).to(OPERAND))
    mirror = 510 - 255 * tl.load(program + _SOLARIZE)
    store_rounded(result_ptr + start + band + at * bands, plane, mirror, inside)


@operator()
def color_bands(images: Tensor, programs: Tensor) -> Tensor:
    count, height, width, bands = images.shape
    sums = programs.new_empty((count, PARTS.value))
    launch(
        band_sum_kernel, (count, PARTS.value),
        images, programs, sums, height * width, bands,
        BLOCK=tile(on_gpu=1024, interpreted=4096), num_warps=8,
    )  # fmt: skip
    result = torch.empty_like(images)
    tiles, constants = tiling(height, width)
    launch(
        band_color_kernel, (count * bands, *tiles),
        images, programs, sums, result, height, width, bands, **constants, num_warps=8,
    )  # fmt: skip
    return result
