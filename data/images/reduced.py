"""Images at a fraction of their size. A JPEG can be decoded at a half, a quarter or an eighth."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# A crop keeps this many times its view's side. With less, the decoder's own filter would show.
OVERSAMPLING = 1.4
_FACTORS = (8, 4, 2)
_Turn = Image.Transpose
_SWAPS_AXES = (_Turn.TRANSPOSE, _Turn.TRANSVERSE, _Turn.ROTATE_90, _Turn.ROTATE_270)
_REVERSES_ROWS = (_Turn.FLIP_TOP_BOTTOM, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_90)
_REVERSES_COLUMNS = (_Turn.FLIP_LEFT_RIGHT, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_270)


class Reduction(NamedTuple):
    """Where the whole upright picture lies in the decoded one, in the whole one's pixels."""

    factor: int
    top: int
    left: int
    height: int
    width: int


def upright_size(image: Image.Image, turn: Image.Transpose | None) -> tuple[int, int]:
    """Height and width."""
    return (image.width, image.height) if turn in _SWAPS_AXES else (image.height, image.width)


def reduce_(image: Image.Image, turn: Image.Transpose | None, most: float) -> Reduction | None:
    """Let a JPEG that is not loaded yet come out up to `most` times smaller."""
    factor = next((each for each in _FACTORS if each <= min(most, *image.size)), None)
    if factor is None:
        return None
    (height, width), stored_width = upright_size(image, turn), image.width
    drafted = image.draft(None, (image.width // factor, image.height // factor))
    if drafted is None:
        return None
    factor = round(stored_width / drafted[1][2])
    # The last row and column stand for a part of a block, and a turn may bring them to the front.
    top = -height % factor if turn in _REVERSES_ROWS else 0
    left = -width % factor if turn in _REVERSES_COLUMNS else 0
    return Reduction(factor, top, left, height, width)


def reduced_by(
    factor: int, pixels: NDArray[np.uint8], decoded: Reduction | None
) -> NDArray[np.uint8]:
    """Return one pixel for each whole block of `factor` x `factor` pixels of the file's picture.

    `decoded` says how much of that reduction the decoder has already done.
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
    """`box` is in the whole picture, so here it falls between pixels. Pillow can resize that."""
    top, left, height, width, flip = box
    top, left, factor = top + reduction.top, left + reduction.left, reduction.factor
    # Cut out first, or the filter would reach past the crop's edges.
    (y, top), (x, left) = divmod(top, factor), divmod(left, factor)
    edges = left / factor, top / factor, (left + width) / factor, (top + height) / factor
    part = image.crop((x, y, x + math.ceil(edges[2]), y + math.ceil(edges[3])))
    resampling = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    view = np.atleast_3d(np.asarray(part.resize((size, size), resampling, edges)))
    return view[:, ::-1] if flip else view
