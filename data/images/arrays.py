"""Reading images from `.npy` files, and finding which axis of an array holds the bands (channels).

Multi-band TIFFs use the same rule for the axis.
"""

import io
import math
from collections.abc import Collection, Sequence

import numpy as np

from mocofast.data.images.bands import SHOWN_CHANNELS, Values
from mocofast.data.images.errors import NEEDS_A_DATASET, UnusableImage, require_bytes, require_size

NPY_START = b"\x93NUMPY"
SET_CHANNELS = "To use them all, set --data.channels"
_MOST_CHANNELS, _MOST_ELONGATED = 256, 8


def read_npy(data: bytes, max_pixels: int, counts: Collection[int]) -> Values:
    """Read a `.npy` file's bytes as an image of the shape `[H, W, bands]`.

    The number of bands must be one of `counts`. Nothing is unpickled.
    """
    stream = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")
    shape, _, dtype = read_header(stream)
    axis = band_axis(shape, dtype, max_pixels, counts)
    return bands_last(np.load(io.BytesIO(data), allow_pickle=False), axis)


def band_axis(
    shape: Sequence[int], dtype: np.dtype, max_pixels: int, counts: Collection[int]
) -> int:
    """Return the axis that holds an image's bands, which is the one whose length is in `counts`.

    The result is 0 or -1, or 2 for a two-axis array, whose single band has no axis yet. Raise
    `UnusableImage` if the array is not one image, is too large, or fits on neither or both ends.
    """
    described = " x ".join(map(str, shape))
    require_numbers(dtype)
    if len(shape) > 3:
        raise UnusableImage(
            f"an array of {described}, which is no picture. If it holds many, {NEEDS_A_DATASET}"
        )
    # A single row or column of numbers is more likely a file of labels than an image.
    if len(shape) < 2 or not math.prod(shape) or (len(shape) == 2 and 1 in shape):
        raise UnusableImage(f"an array of {described or 'one number'}, which is no picture")
    lengths = {2: 1} if len(shape) == 2 else {0: shape[0], -1: shape[-1]}
    fitting = [axis for axis, length in lengths.items() if length in counts]
    if not fitting:
        raise _no_axis_fits(shape, min(lengths.values()), max(counts))
    if fitting[1:]:
        raise UnusableImage(
            f"an array of {described}, whose first and last axis may each be its bands. "
            "Save it as a TIFF that states its `planarconfig`"
        )
    height, width = (n for axis, n in enumerate(shape) if len(shape) == 2 or axis != fitting[0] % 3)
    require_size(width, height, max_pixels)
    require_bytes(math.prod(shape) * dtype.itemsize)
    return fitting[0]


def _no_axis_fits(shape: Sequence[int], shorter_end: int, channels: int) -> UnusableImage:
    """Return the error for an array whose first and last axes both have the wrong length for bands.

    `shorter_end` is the length of the shorter of the two. The error calls it the number of bands
    only if that axis is the array's shortest, and the other axes have a usual aspect ratio.
    """
    *_, shorter, longer = sorted(shape)
    if len(shape) == 2 or (shorter_end < shorter and longer <= _MOST_ELONGATED * shorter):
        return wrong_bands(shorter_end, channels)
    return UnusableImage(
        f"an array of {' x '.join(map(str, shape))}, in which neither the first nor the last axis "
        f"has the length of data.channels. If it holds many images, {NEEDS_A_DATASET}"
    )


def require_numbers(dtype: np.dtype | None) -> None:
    if dtype is None or dtype.kind not in "buif":
        raise UnusableImage(f"an array of {dtype or 'unknown'} values, which are no brightness")


def bands_last(values: Values, axis: int) -> Values:
    """Return the array as `[H, W, bands]`, given its band `axis`. Booleans become 0 and 255."""
    values = np.moveaxis(np.atleast_3d(values), axis, -1)
    return values * np.uint8(255) if values.dtype == bool else values


def wrong_bands(found: int, channels: int = 3) -> UnusableImage:
    """Return the error for a file that has `found` bands when `channels` are expected.

    The message advises another `data.channels` only if each file would then be one whole image.
    """
    if found > _MOST_CHANNELS:
        return UnusableImage(
            f"it has {found} bands, and data.channels can be at most {_MOST_CHANNELS}. "
            f"To choose among them, {NEEDS_A_DATASET}"
        )
    if channels not in SHOWN_CHANNELS and found < channels:
        return UnusableImage(
            f"it has {found} band{'s' * (found > 1)}, and data.channels is {channels}. Each file "
            f"must hold all bands of its image. To join several files, {NEEDS_A_DATASET}"
        )
    return UnusableImage(f"it has {found} bands. {SET_CHANNELS} {found}")
