"""Triton kernels for the colour augmentations: jitter, greyscale, blur and solarisation.

Each image's operations are listed in its colour program, as `color_reference.py` describes. One
pass finds the mean grey that the contrast needs, and a second pass does all the rest.

The three bands (channels) of an RGB image are processed together, since saturation and hue mix
them. With any other number of bands, each is processed separately: brightness and contrast scale
every band alike, greyscale sets each to the bands' mean, and other saturations and hue do not
exist.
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
# The number of parts into which an image is split when it is summed for the contrast's mean.
_PARTS = tl.constexpr(4)


def apply_color(images: Tensor, programs: Tensor, in_triton: bool) -> Tensor:
    """Return a uint8 `[N, H, W, C]` batch with each image's colour augmentations applied.

    Row `i` of `programs` lists the operations for image `i`, as `color_reference.py` describes.
    """
    if in_triton:
        return _color(images.contiguous(), programs.contiguous())
    return color_reference(images, programs)


@triton.jit
def _slot_of(program: tl.tensor, op: tl.constexpr) -> tl.tensor:
    """Return the last position of `op` in an image's list of colour operations, or -1 if absent."""
    slots = tl.arange(0, 8)
    ops = tl.load(program + slots, mask=slots < _SLOTS, other=0.0)
    return tl.max(tl.where(ops == op, slots, -1))


@triton.jit
def _fade(turns: tl.tensor) -> tl.tensor:
    """Return how far an RGB channel is faded, from 0 to 1, at a hue `turns` away from its own.

    The result is 0 within a sixth of a turn of the colour wheel, and rises to 1 over the next
    sixth.
    """
    return tl.clamp(6 * tl.abs(turns - tl.floor(turns + 0.5)) - 1, 0.0, 1.0)


@triton.jit
def _recolored_rgb(
    at: tl.tensor, program: tl.tensor, slots: tl.tensor, mean_grey: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the RGB pixels at `at`, and apply the first `slots` colour operations of `program`.

    Return red, green and blue in fp32. The operations are those of `color_reference.py`.
    """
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
            # Brightness blends with black, contrast with the image's mean grey, and saturation with
            # the pixel's own grey.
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
    """Return one channel's values after the brightness and contrast operations of `program`.

    Only the operations at positions `slot` up to, but not including, `end` are applied. `mean` is
    the image's mean grey, which the contrast blends with.
    """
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
    """Return the grey value of the non-RGB pixels at `at`, which is the mean over their channels.

    The value is the one after the first `end` colour operations of `program` have been applied.
    """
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
    """Sum the grey values of one part of one image, to find the mean that contrast jitter needs.

    `images` is `[N, H, W, bands]`, and each program writes `sums[image, part]`. The pixels are
    summed as they will be after the colour operations that come before the contrast.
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
    """Return `position` mirrored at the image's edges into `[0, size)`: reflection padding."""
    return tl.maximum(size - 1 - tl.abs(size - 1 - tl.abs(position)), 0)


@triton.jit
def _locate_tile(
    height: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's pixel offsets to read, its offsets to write, and the mask for writing.

    The tile has a border (halo) as wide as the largest blur radius, which is computed but masked
    out of the write.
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
    """Return the `[TILE, TILE]` matrix B that applies a 1-D Gaussian blur by matrix product.

    B[i, j] is the normalised Gaussian weight of the distance i - j.
    """
    lanes = tl.arange(0, TILE)
    reach, falloff = tl.ceil(3 * sigma), -0.5 / (sigma * sigma)
    taps = tl.abs(lanes - _HALO).to(tl.float32)
    norm = tl.sum(tl.where(taps <= reach, tl.exp(falloff * taps * taps), 0.0))
    gap = tl.abs(lanes[:, None] - lanes[None, :]).to(tl.float32)
    return tl.where(gap <= reach, tl.exp(falloff * gap * gap) / norm, 0.0)


@triton.jit
def _store_rounded(at: tl.tensor, plane: tl.tensor, mirror: tl.tensor, inside: tl.tensor) -> None:
    """Round `plane` to uint8 and store it at `at`, solarising it first if `mirror` is 255.

    The stored value is `min(plane, mirror - plane)`. A `mirror` of 510 only keeps it within 255.
    """
    tl.store(at, (tl.minimum(plane, mirror - plane) + 0.5).to(tl.uint8), mask=inside)


@triton.jit
def _blurred(plane: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """Return `matrix @ plane @ matrix`, which blurs a tile along y and along x on tensor cores."""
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
    """Apply an image's colour operations, blur and solarisation to one tile of `[N, H, W, bands]`.

    The blur is B @ tile @ B, for a Gaussian matrix B. One Triton program handles all three bands
    (channels) of an RGB image, or a single band of any other image.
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
        # To fit in the registers, the planes are cast to 16 bits, and each is stored as soon as it
        # is blurred.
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
        # With 128 registers a thread, two blocks fit on a multiprocessor of sm_90. On other GPUs,
        # so few registers would spill.
        maxnreg_on_sm_90=128 if is_rgb else None,
    )  # fmt: skip
    return result
