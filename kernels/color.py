"""The colour programs in two passes: one for the contrast's mean, and one for all the rest.

RGB's three bands go through a program together, since saturation and hue mix them. With any other
number of bands, each goes alone: brightness and contrast scale every band alike, greyscale gives
each the bands' mean, and there is no other saturation and no hue.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.color_reference import (
    BLUR_RADIUS,
    LUMA,
    PROGRAM_LENGTH,
    SIGMA,
    SLOTS,
    SOLARIZE,
    ColorOp,
    color_reference,
)
from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import launch, operator, tile

_SLOTS, _LENGTH, _SIGMA, _SOLARIZE = map(tl.constexpr, (SLOTS, PROGRAM_LENGTH, SIGMA, SOLARIZE))
_NONE, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = (tl.constexpr(int(op)) for op in ColorOp)
_RED, _GREEN, _BLUE = map(tl.constexpr, LUMA)
_HALO = tl.constexpr(BLUR_RADIUS)
_PARTS = tl.constexpr(4)  # Of an image, each with its own sum for the contrast's mean.


def apply_color(images: Tensor, programs: Tensor, in_triton: bool) -> Tensor:
    """Run row `i` of `programs` on image `i` of a uint8 `[N, H, W, C]` batch."""
    if in_triton:
        return _color(images.contiguous(), programs.contiguous())
    return color_reference(images, programs)


@triton.jit
def _slot_of(program: tl.tensor, op: tl.constexpr) -> tl.tensor:
    """The last slot with that operation, or -1."""
    slots = tl.arange(0, 8)
    ops = tl.load(program + slots, mask=slots < _SLOTS, other=0.0)
    return tl.max(tl.where(ops == op, slots, -1))


@triton.jit
def _fade(turns: tl.tensor) -> tl.tensor:
    """0 within a sixth of a turn of a channel's own hue, rising to 1 over the next sixth."""
    return tl.clamp(6 * tl.abs(turns - tl.floor(turns + 0.5)) - 1, 0.0, 1.0)


@triton.jit
def _recolored_rgb(
    at: tl.tensor, program: tl.tensor, slots: tl.tensor, mean_grey: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """These RGB pixels after a program's first `slots` operations, as in `color_reference.py`."""
    red, green, blue = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    red, green, blue = red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)
    slot = 0
    while slot < slots:
        op, amount = tl.load(program + slot), tl.load(program + _SLOTS + slot)
        if op == _HUE:
            high = tl.maximum(tl.maximum(red, green), blue)
            low = tl.minimum(tl.minimum(red, green), blue)
            chroma = high - low
            from_red = (chroma + green + blue - red - low) / (6 * (chroma + 1e-6))
            hue = tl.where(green < blue, -from_red, from_red) + amount
            red = high - chroma * _fade(hue)
            green = high - chroma * _fade(hue - 1 / 3)
            blue = high - chroma * _fade(hue - 2 / 3)
        elif op != _NONE:
            # The other three blend with black, the image's mean grey, or the pixel's own grey.
            grey = _RED * red + _GREEN * green + _BLUE * blue
            anchor = tl.where(op == _SATURATION, grey, tl.where(op == _CONTRAST, mean_grey, 0.0))
            rest = (1 - amount) * anchor
            red = tl.clamp(amount * red + rest, 0.0, 255.0)
            green = tl.clamp(amount * green + rest, 0.0, 255.0)
            blue = tl.clamp(amount * blue + rest, 0.0, 255.0)
        slot += 1
    return red, green, blue


@triton.jit
def _scaled(
    band: tl.tensor, program: tl.tensor, slot: tl.tensor, end: tl.tensor, mean: tl.tensor
) -> tl.tensor:
    """One band, after the brightness and the contrast among the slots from `slot` to `end`."""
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
    grey_slot = _slot_of(program, _SATURATION)
    grey_slot = tl.where((grey_slot < 0) | (grey_slot > end), end, grey_slot)
    total, band = tl.zeros(at.shape, tl.float32), 0
    while band < bands:
        total += _scaled(tl.load(at + band).to(tl.float32), program, 0 * end, grey_slot, mean)
        band += 1
    return _scaled(total / bands, program, grey_slot + 1, end, mean)


@triton.jit(do_not_specialize=["bands"])
def grey_sum_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: tl.tensor,
    bands: tl.tensor,
    RGB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """sums[image, part] = sum(grey) over a part of the pixels of `images` `[N, H, W, bands]`.

    The pixels are taken as they will be when the program reaches its contrast slot.
    """
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    program = programs_ptr + image * _LENGTH
    contrast_slot = _slot_of(program, _CONTRAST)
    total = tl.zeros([BLOCK], tl.float32)
    first = part * BLOCK
    while (first < pixels) & (contrast_slot >= 0):
        pixel = first + tl.arange(0, BLOCK)
        at = images_ptr + (image * pixels + pixel % pixels) * (3 if RGB else bands)
        if RGB:
            red, green, blue = _recolored_rgb(at, program, contrast_slot, 0.0)
            grey = _RED * red + _GREEN * green + _BLUE * blue
        else:
            grey = _grey(at, bands, program, contrast_slot, 0.0)
        total += tl.where(pixel < pixels, grey, 0.0)
        first += _PARTS * BLOCK
    tl.store(sums_ptr + image * _PARTS + part, tl.sum(total))


@triton.jit
def _reflect(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A position outside the image, mirrored at its edge."""
    return tl.maximum(size - 1 - tl.abs(size - 1 - tl.abs(position)), 0)


@triton.jit
def _locate_tile(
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
def _blur_matrix(sigma: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """B[i, j] is a Gaussian of i - j."""
    lanes = tl.arange(0, TILE)
    reach, falloff = tl.ceil(3 * sigma), -0.5 / (sigma * sigma)
    taps = tl.abs(lanes - _HALO).to(tl.float32)
    norm = tl.sum(tl.where(taps <= reach, tl.exp(falloff * taps * taps), 0.0))
    gap = tl.abs(lanes[:, None] - lanes[None, :]).to(tl.float32)
    return tl.where(gap <= reach, tl.exp(falloff * gap * gap) / norm, 0.0)


@triton.jit
def _store_rounded(at: tl.tensor, plane: tl.tensor, mirror: tl.tensor, inside: tl.tensor) -> None:
    """Values above half of `mirror` are reflected there: 255 solarises, and 510 only clamps."""
    tl.store(at, (tl.minimum(plane, mirror - plane) + 0.5).to(tl.uint8), mask=inside)


@triton.jit
def _blurred(plane: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """B @ plane @ B: along y and along x, on tensor cores."""
    return tl.dot(tl.dot(matrix, plane).to(matrix.dtype), matrix)


@triton.jit(do_not_specialize=["bands"])
def color_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    result_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    bands: tl.tensor,
    RGB: tl.constexpr,
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """result = B @ program(images) @ B, on one tile of `[N, H, W, bands]`.

    A program takes all three bands of an RGB image, and one band of any other.
    """
    if RGB:
        image, band, stride = tl.program_id(0).to(tl.int64), 0, 3
    else:
        image, band = (tl.program_id(0) // bands).to(tl.int64), tl.program_id(0) % bands
        stride = bands
    program, start = programs_ptr + image * _LENGTH, image * height * width * stride
    source, at, inside = _locate_tile(height, width, TILE)
    pixels = images_ptr + start + source * stride
    mean = tl.sum(tl.load(sums_ptr + image * _PARTS + tl.arange(0, _PARTS))) / (height * width)
    if RGB:
        red, green, blue = _recolored_rgb(pixels, program, _SLOTS, mean)
    else:
        first, end = 0 * band, 0 * band + _SLOTS
        if _slot_of(program, _SATURATION) >= 0:
            plane = _grey(pixels, bands, program, end, mean)
        else:
            plane = _scaled(tl.load(pixels + band).to(tl.float32), program, first, end, mean)

    target, at = result_ptr + start + band, at * stride
    sigma, mirror = tl.load(program + _SIGMA), 510 - 255 * tl.load(program + _SOLARIZE)
    if not RGB:
        if sigma > 0:
            plane = _blurred(plane.to(OPERAND), _blur_matrix(sigma, TILE).to(OPERAND))
        _store_rounded(target + at, plane, mirror, inside)
    elif sigma > 0:
        # Narrow planes, each stored as soon as it is blurred, keep this within the registers.
        planes = red.to(OPERAND), green.to(OPERAND), blue.to(OPERAND)
        matrix = _blur_matrix(sigma, TILE).to(OPERAND)
        for channel in tl.static_range(3):
            _store_rounded(target + channel + at, _blurred(planes[channel], matrix), mirror, inside)
    else:
        _store_rounded(target + at, red, mirror, inside)
        _store_rounded(target + 1 + at, green, mirror, inside)
        _store_rounded(target + 2 + at, blue, mirror, inside)


@operator()
def _color(images: Tensor, programs: Tensor) -> Tensor:
    count, height, width, bands = images.shape
    sums, is_rgb = programs.new_empty((count, _PARTS.value)), bands == 3
    launch(
        grey_sum_kernel, (count, _PARTS.value),
        images, programs, sums, height * width, bands,
        RGB=is_rgb, BLOCK=tile(on_gpu=1024, interpreted=4096), num_warps=8,
    )  # fmt: skip
    result, side = torch.empty_like(images), tile(on_gpu=64, interpreted=128)
    tiles = (triton.cdiv(size, side - 2 * BLUR_RADIUS) for size in (height, width))
    launch(
        color_kernel, (count if is_rgb else count * bands, *tiles),
        images, programs, sums, result, height, width, bands,
        RGB=is_rgb, TILE=side, OPERAND=tl.float32 if INTERPRETED else tl.float16, num_warps=8,
        # Two blocks then fit a multiprocessor. On other cards, so few registers would spill.
        maxnreg_on_sm_90=128 if is_rgb else None,
    )  # fmt: skip
    return result
