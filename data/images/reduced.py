"""Decoding and shrinking images to a fraction of their resolution, and cropping views from them.

A JPEG can be decoded directly at a half, a quarter or an eighth of its resolution.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# A crop of a reduced image keeps at least this many times its view's pixels per side. With fewer,
# the decoder's own downscaling filter would show in the view.
OVERSAMPLING = 1.4
_FACTORS = (8, 4, 2)
_Turn = Image.Transpose
_SWAPS_AXES = (_Turn.TRANSPOSE, _Turn.TRANSVERSE, _Turn.ROTATE_90, _Turn.ROTATE_270)
_REVERSES_ROWS = (_Turn.FLIP_TOP_BOTTOM, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_90)
_REVERSES_COLUMNS = (_Turn.FLIP_LEFT_RIGHT, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_270)


class Reduction(NamedTuple):
    """How a JPEG that was decoded at 1/`factor` of its resolution maps to the full upright image.

    `height` and `width` are the full image's, and `top` and `left` are its offset within the
    decoded one. All four are in full-resolution pixels.
    """

    factor: int
    top: int
    left: int
    height: int
    width: int


def upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    """Return the (height, width) that the image has once `turn` has made it upright."""
    return (image.width, image.height) if turn in _SWAPS_AXES else (image.height, image.width)


def reduce_(image: Image.Image, turn: Image.Transpose | None, most: float) -> Reduction | None:
    """Tell Pillow to decode a JPEG at a resolution that is up to `most` times lower.

    This changes `image` in place, and its pixels must not be loaded yet. Return the reduction that
    was set, or None if the image stays at full resolution.
    """
    factor = next((each for each in _FACTORS if each <= min(most, *image.size)), None)
    if factor is None:
        return None
    (height, width), stored_width = upright_size(image, turn), image.width
    drafted = image.draft(None, (image.width // factor, image.height // factor))
    if drafted is None:
        return None
    factor = round(stored_width / drafted[1][2])
    # The last decoded row and column may cover only part of a block of `factor` pixels. Turning the
    # image upright may move them to the top or the left, which offsets the picture.
    top = -height % factor if turn in _REVERSES_ROWS else 0
    left = -width % factor if turn in _REVERSES_COLUMNS else 0
    return Reduction(factor, top, left, height, width)


def reduced_by(
    factor: int, pixels: NDArray[np.uint8], decoded: Reduction | None
) -> NDArray[np.uint8]:
    """Downscale an image to one pixel for each whole `factor` x `factor` block of the original.

    If `decoded` is given, the JPEG decoder has already reduced `pixels` by `decoded.factor`, and
    only the rest of the reduction is done here.
    """
    if decoded:
        top, left = int(decoded.top > 0), int(decoded.left > 0)
        height, width = decoded.height // decoded.factor, decoded.width // decoded.factor
        pixels, factor = pixels[top : top + height, left : left + width], factor // decoded.factor
    if factor == 1:
        return np.ascontiguousarray(pixels)
    height, width, channels = pixels.shape
    whole_blocks = 0, 0, width - width % factor, height - height % factor
    parts = [pixels] if channels == 3 else list(pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(Image.fromarray(p).reduce(factor, whole_blocks)) for p in parts])


def view_of(
    image: Image.Image, reduction: Reduction, box: list[int], size: int, bicubic: bool
) -> NDArray[np.uint8]:
    """Crop `box` from an image that was decoded at reduced resolution, and resize it to a square.

    `box` is (top, left, height, width, flip) in full-resolution pixels, so its edges may fall
    between the reduced image's pixels. Pillow's resize accepts such fractional edges.
    """
    top, left, height, width, flip = box
    top, left, factor = top + reduction.top, left + reduction.left, reduction.factor
    # Crop before resizing, or the resampling filter would read pixels beyond the crop's edges.
    (y, top), (x, left) = divmod(top, factor), divmod(left, factor)
    edges = left / factor, top / factor, (left + width) / factor, (top + height) / factor
    part = image.crop((x, y, x + math.ceil(edges[2]), y + math.ceil(edges[3])))
    resampling = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    view = np.atleast_3d(np.asarray(part.resize((size, size), resampling, edges)))
    return view[:, ::-1] if flip else view
