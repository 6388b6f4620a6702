"""The colour programs in two passes: one for the contrast's mean, and one for all the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.color_bands import color_bands
from mocofast.kernels.color_reference import (
    LUMA,
    PROGRAM_LENGTH,
    SIGMA,
    SLOTS,
    SOLARIZE,
    ColorOp,
    color_reference,
)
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
_NONE, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = (tl.constexpr(int(op)) for op in ColorOp)
_RED, _GREEN, _BLUE = map(tl.constexpr, LUMA)


def apply_color(images: Tensor, programs: Tensor, in_triton: bool) -> Tensor:
    """Run row `i` of `programs` on image `i` of a uint8 `[N, H, W, C]` batch."""
    if in_triton:
        kernel = _color if images.shape[3] == 3 else color_bands
        return kernel(images.contiguous(), programs.contiguous())
    return color_reference(images, programs)


@triton.jit
def _load_rgb(at: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    red, green, blue = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    return red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)


@triton.jit
def _fade(turns: tl.tensor) -> tl.tensor:
    """0 within a sixth of a turn of a channel's own hue, rising to 1 over the next sixth."""
    return tl.clamp(6 * tl.abs(turns - tl.floor(turns + 0.5)) - 1, 0.0, 1.0)


@triton.jit
def _run_program(
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
    program: tl.tensor,
    slots: tl.tensor,
    mean_grey: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first `slots` operations of a colour program, as in `color_reference.py`."""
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
def grey_sum_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """sums[image, part] = sum(luma . rgb) over a part of the pixels of `images` `[N, H, W, 3]`.

    The pixels are taken as they will be when the program reaches its contrast slot.
    """
    image, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    program = programs_ptr + image * _LENGTH
    contrast_slot = slot_of(program, _CONTRAST)
    total = tl.zeros([BLOCK], tl.float32)
    first = part * BLOCK
    while (first < pixels) & (contrast_slot >= 0):
        pixel = first + tl.arange(0, BLOCK)
        red, green, blue = _load_rgb(images_ptr + (image * pixels + pixel % pixels) * 3)
        red, green, blue = _run_program(red, green, blue, program, contrast_slot, 0.0)
        total += tl.where(pixel < pixels, _RED * red + _GREEN * green + _BLUE * blue, 0.0)
        first += PARTS * BLOCK
    tl.store(sums_ptr + image * PARTS + part, tl.sum(total))


@triton.jit
def color_kernel(
    images_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    result_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """result = B @ program(images) @ B for each channel, on one tile of `[N, H, W, 3]`."""
    image = tl.program_id(0).to(tl.int64)
    program = programs_ptr + image * _LENGTH
    start = image * height * width * 3
    source, at, inside = locate_tile(height, width, TILE)
    red, green, blue = _load_rgb(images_ptr + start + source * 3)
    grey_sum = tl.sum(tl.load(sums_ptr + image * PARTS + tl.arange(0, PARTS)))
    red, green, blue = _run_program(red, green, blue, program, _SLOTS, grey_sum / (height * width))

    target, at = result_ptr + start, at * 3
    sigma, mirror = tl.load(program + _SIGMA), 510 - 255 * tl.load(program + _SOLARIZE)
    if sigma > 0:
        # Narrow planes, each stored as soon as it is blurred, keep this within the registers.
        planes = red.to(OPERAND), green.to(OPERAND), blue.to(OPERAND)
        matrix = blur_matrix(sigma, TILE).to(OPERAND)
        for channel in tl.static_range(3):
            store_rounded(target + channel + at, blurred(planes[channel], matrix), mirror, inside)
    else:
        store_rounded(target + at, red, mirror, inside)
        store_rounded(target + 1 + at, green, mirror, inside)
        store_rounded(target + 2 + at, blue, mirror, inside)


@operator()
def _color(images: Tensor, programs: Tensor) -> Tensor:
    count, height, width, _ = images.shape
    sums = programs.new_empty((count, PARTS.value))
    launch(
        grey_sum_kernel, (count, PARTS.value),
        images, programs, sums, height * width,
        BLOCK=tile(on_gpu=1024, interpreted=4096), num_warps=8,
    )  # fmt: skip
    result = torch.empty_like(images)
    tiles, constants = tiling(height, width)
    launch(
        color_kernel, (count, *tiles),
        images, programs, sums, result, height, width, **constants, num_warps=8,
        # Two blocks then fit a multiprocessor. On other cards, so few registers would spill.
        maxnreg_on_sm_90=128,
    )  # fmt: skip
    return result
