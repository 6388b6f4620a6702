"""Python wrappers for the C++ crop and colour augmentations in `views.cpp`.

The C++ code gets only raw addresses, so dtypes, shapes and bounds are checked here.
"""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from mocofast.kernels.color_reference import PROGRAM_LENGTH
from mocofast.kernels.cpp import load_library

_SOURCE = Path(__file__).with_name("views.cpp")


@cache
def _library() -> ctypes.CDLL:
    return load_library(_SOURCE, "views", ["-fopenmp-simd"])


def _call(function: str, tensors: tuple[Tensor, ...], *numbers: int) -> None:
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
    getattr(_library(), function)(*addresses, *map(ctypes.c_int64, numbers))


def _dense(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape):
        raise ValueError(f"expected {dtype} {shape} on the CPU, got {tensor.dtype} {tensor.shape}")
    return tensor.contiguous()


def crop_in_cpp(pixels: Tensor, windows: Tensor, size: int, bicubic: bool, channels: int) -> Tensor:
    """Crop, resize and flip images on the CPU in C++, as `crop_and_resize` does in Triton or torch.

    Each row of `windows` describes one crop of the flat uint8 buffer `pixels`. The result is uint8
    `[len(windows), size, size, channels]`.
    """
    pixels = _dense(pixels, torch.uint8, len(pixels))
    windows = _dense(windows, torch.int64, len(windows), 7)
    table = windows.numpy()
    offset, channel_stride, row_stride, column_stride, height, width, _ = table.T
    last = (
        offset
        + (channels - 1) * channel_stride
        + (height - 1) * row_stride
        + (width - 1) * column_stride
    )
    if table.min() < 0 or table[:, 4:6].min() < 1 or last.max() >= len(pixels):
        raise ValueError("a window lies outside the pixels")
    result = pixels.new_empty((len(windows), size, size, channels))
    _call("crop", (pixels, windows, result), len(windows), size, channels, bicubic)
    return result


def color_in_cpp(images: Tensor, programs: Tensor) -> Tensor:
    """Return uint8 `[N, H, W, C]` images with their colour augmentations applied by the C++ code.

    This is the CPU version of `apply_color`: row `i` of `programs` lists image `i`'s operations.
    """
    count, height, width, channels = images.shape
    images = _dense(images, torch.uint8, *images.shape)
    programs = _dense(programs, torch.float32, count, PROGRAM_LENGTH)
    result = torch.empty_like(images)
    _call("color", (images, programs, result), count, height, width, channels)
    return result
