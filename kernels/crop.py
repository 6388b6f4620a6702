"""Antialiased crop, resize and flip of differently sized images, in one kernel launch.

The images lie in one flat uint8 buffer. A row of `windows` describes one crop: the offset of its
first pixel, its channel, row and column strides, its height and width, and whether to flip it.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import launch, operator, tile


def crop_reference(
    pixels: Tensor, windows: Tensor, size: int, bicubic: bool = False, channels: int = 3
) -> Tensor:
    mode = "bicubic" if bicubic else "bilinear"
    result = pixels.new_empty((len(windows), size, size, channels))
    for target, window in zip(result, windows.tolist(), strict=True):
        offset, *strides, height, width, flip = window
        crop = pixels[offset:].as_strided((channels, height, width), strides)[None]
        if strides[0] == 1:
            crop = crop.contiguous(memory_format=torch.channels_last)
        # torch can resize uint8 directly only on a CPU, where that is several times faster.
        if crop.is_cpu:
            view = F.interpolate(crop, (size, size), mode=mode, antialias=True)
        else:
            view = F.interpolate(crop.float(), (size, size), mode=mode, antialias=True)
            view = view.round().clamp(0, 255)
        if flip:
            view = view.flip(3)
        target.copy_(view[0].permute(1, 2, 0))
    return result


def crop_and_resize(
    pixels: Tensor,
    windows: Tensor,
    size: int,
    in_triton: bool,
    bicubic: bool = False,
    channels: int = 3,
) -> Tensor:
    """Cut crops out of the flat uint8 buffer `pixels`, resize them, and flip those that ask for it.

    Each row of `windows` describes one crop, and gives one uint8 `[size, size, channels]` view.
    """
    if in_triton:
        return _crop(pixels, windows.contiguous(), size, bicubic, channels)
    return crop_reference(pixels, windows, size, bicubic, channels)


@triton.jit
def _footprint(
    position: tl.tensor, extent: tl.tensor, size: tl.tensor, BICUBIC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return which input pixels each output `position` reads, when resizing `extent` to `size`.

    The results are along one axis, in input pixels: the output's centre, the first input that it
    reads, the filter's radius, and the number of inputs (taps) to read.
    """
    scale = extent.to(tl.float32) / size
    reach = tl.maximum(scale, 1.0) * (1 + BICUBIC)
    centre = (position + 0.5) * scale - 0.5
    first = tl.maximum(tl.floor(centre - reach).to(tl.int32) + 1, 0)
    return centre, first, reach, tl.ceil(2 * reach).to(tl.int32)


@triton.jit
def _weight(
    source: tl.tensor, centre: tl.tensor, reach: tl.tensor, extent: tl.tensor, BICUBIC: tl.constexpr
) -> tl.tensor:
    distance = tl.abs(source - centre) / reach
    if BICUBIC:  # This is the Catmull-Rom cubic, which Pillow also uses.
        d = 2 * distance
        weight = tl.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    else:
        weight = 1 - distance
    return tl.where((source < extent) & (distance < 1), weight, 0.0)


@triton.jit
def _to_pixel(value: tl.tensor) -> tl.tensor:
    """Round `value` to uint8, clamping it because bicubic resizing overshoots at sharp edges."""
    return tl.clamp(value + 0.5, 0.0, 255.0).to(tl.uint8)


@triton.jit
def crop_kernel(
    pixels_ptr: tl.tensor,
    windows_ptr: tl.tensor,
    result_ptr: tl.tensor,
    size: tl.tensor,
    BICUBIC: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Crop, resize and flip one block of a view's pixels, with an antialiasing filter.

        result = sum(weight * source) / sum(weight), over the source pixels near each output

    The bilinear weight is a triangle in y times one in x. Each has the downscaling factor as its
    radius, or one pixel if that is more. The bicubic filter is twice as wide. `windows` is
    `[views, 7]`, and `result` is `[views, size, size, CHANNELS]`. A program handles three channels,
    which share their weights.
    """
    view = tl.program_id(0).to(tl.int64)
    window = windows_ptr + view * 7
    origin = pixels_ptr + tl.load(window)
    channel_stride, row_stride = tl.load(window + 1), tl.load(window + 2)
    column_stride = tl.load(window + 3)
    first = 3 * tl.program_id(2) if CHANNELS > 3 else 0
    origin += first * channel_stride
    has_second, has_third = first + 1 < CHANNELS, first + 2 < CHANNELS
    height, width = tl.load(window + 4).to(tl.int32), tl.load(window + 5).to(tl.int32)

    pixel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = tl.where(tl.load(window + 6) != 0, size - 1 - pixel % size, pixel % size)
    centre_y, first_y, reach_y, taps_y = _footprint(pixel // size, height, size, BICUBIC)
    centre_x, first_x, reach_x, taps_x = _footprint(column, width, size, BICUBIC)
    red, green = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    blue, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    tap = 0
    while tap < taps_y * taps_x:
        y, x = first_y + tap // taps_x, first_x + tap % taps_x
        weight = _weight(y, centre_y, reach_y, height, BICUBIC)
        weight *= _weight(x, centre_x, reach_x, width, BICUBIC)
        source, counts = origin + y * row_stride + x * column_stride, weight != 0
        red += weight * tl.load(source, mask=counts, other=0).to(tl.float32)
        source += channel_stride
        green += weight * tl.load(source, mask=counts & has_second, other=0).to(tl.float32)
        source += channel_stride
        blue += weight * tl.load(source, mask=counts & has_third, other=0).to(tl.float32)
        total += weight
        tap += 1

    inside = pixel < size * size
    total = tl.where(inside, total, 1.0)
    target = result_ptr + (view * size * size + pixel) * CHANNELS + first
    tl.store(target, _to_pixel(red / total), mask=inside)
    tl.store(target + 1, _to_pixel(green / total), mask=inside & has_second)
    tl.store(target + 2, _to_pixel(blue / total), mask=inside & has_third)


@operator()
def _crop(pixels: Tensor, windows: Tensor, size: int, bicubic: bool, channels: int) -> Tensor:
    result = pixels.new_empty((len(windows), size, size, channels))
    block = tile(on_gpu=256, interpreted=4096)
    grid = (len(windows), triton.cdiv(size * size, block), triton.cdiv(channels, 3))
    launch(
        crop_kernel,
        grid,
        pixels,
        windows,
        result,
        size,
        BICUBIC=bicubic,
        CHANNELS=channels,
        BLOCK=block,
        num_warps=4,
    )
    return result
