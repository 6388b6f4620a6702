"""Arrays of bands, from `.npy` files and from multi-band TIFFs: which axis holds the bands."""

import io
import math
from collections.abc import Collection, Sequence

import numpy as np

from mocofast.data.images.bands import Values
from mocofast.data.images.errors import UnusableImage, require_bytes, require_size

NPY_START = b"\x93NUMPY"


def read_npy(data: bytes, max_pixels: int, counts: Collection[int]) -> Values:
    """`[H, W, bands]`, for one of these `counts` of bands. Nothing is unpickled."""
    stream = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")
    shape, _, dtype = read_header(stream)
    axis = band_axis(shape, dtype, max_pixels, counts)
    return bands_last(np.load(io.BytesIO(data), allow_pickle=False), axis)


def band_axis(
    shape: Sequence[int],
    dtype: np.dtype,
    max_pixels: int,
    counts: Collection[int],
    stated: str = "",
) -> int:
    """0 or -1, or 2 for a single band with no axis. `stated` has tifffile's letters for them."""
    described = " x ".join(map(str, shape))
    if dtype.kind not in "buif":
        raise UnusableImage(f"an array of {dtype} values, which are no brightness")
    if len(shape) not in (2, 3) or not math.prod(shape):
        raise UnusableImage(f"an array of {described or 'one number'}, which is no picture")
    lengths = {2: 1} if len(shape) == 2 else {0: shape[0], -1: shape[-1]}
    if named := [axis for axis in (0, -1) if len(stated) == 3 and stated[axis] in "SC"]:
        lengths = {named[0]: shape[named[0]]}
    fitting = [axis for axis, length in lengths.items() if length in counts]
    if not fitting:
        raise wrong_bands(min(lengths.values()), max(counts))
    if fitting[1:]:
        raise UnusableImage(
            f"an array of {described}, whose first and last axis may each be its bands. "
            "Save it as a TIFF that states its `planarconfig`"
        )
    height, width = (n for axis, n in enumerate(shape) if len(shape) == 2 or axis != fitting[0] % 3)
    require_size(width, height, max_pixels)
    require_bytes(math.prod(shape) * dtype.itemsize)
    return fitting[0]


def bands_last(values: Values, axis: int) -> Values:
    values = np.moveaxis(np.atleast_3d(values), axis, -1)
    return values * np.uint8(255) if values.dtype == bool else values


def wrong_bands(found: int, channels: int) -> UnusableImage:
    return UnusableImage(
        f"it has {found} band{'s' * (found > 1)}, and data.channels is {channels}. "
        f"For such images, set --data.channels {found}"
    )
