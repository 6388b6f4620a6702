"""An image's pixel values at the file's own bit depth, and their conversion to 8 bits."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageFile

from mocofast.data.config import Ranges, ValueRange

Values = NDArray[Any]
Mask = NDArray[np.bool_]

# With 1 or 3 channels, a file is converted to the grey or RGB picture that a viewer would show.
# With any other number of channels, its bands are taken as they are.
SHOWN_CHANNELS = (1, 3)
# Float rasters that state no nodata value mark missing pixels with NaN, or with the extremes of
# their type. Values of this magnitude or more therefore count as missing.
_LARGEST_DATA = np.float64(1e30)


@dataclass(frozen=True)
class Bands:
    """An image's bands (channels) as the file stores them, before any conversion to 8 bits.

    `full_range` is the range of values that the file's type can hold. `alpha` has the shape
    `[H, W]`, and lies in that range too.
    """

    colors: Values  # [H, W, bands]. `to_image` needs 1 or 3 bands.
    full_range: ValueRange
    alpha: Values | None = None
    white_is_zero: bool = False
    gaps: Mask | None = None  # True where the file says that it has no data. Shaped as `colors`.

    @classmethod
    def of(cls, values: Values, full_range: ValueRange, has_alpha: bool = False) -> "Bands":
        """Build grey or RGB `Bands` from an array of the shape `[H, W]` or `[H, W, bands]`.

        With `has_alpha`, the last band is the alpha. Otherwise a fourth band is dropped.
        """
        values = np.atleast_3d(values)
        colors = values[..., : 3 if values.shape[2] >= 3 else 1]
        return cls(colors, full_range, values[..., -1] if has_alpha else None)

    @property
    def is_deep(self) -> bool:
        """Whether the values are stored with more than 8 bits."""
        return self.colors.itemsize > 1

    def applied_range(self, value_range: Ranges | None) -> Ranges:
        """Return the range of values that is scaled to 0..255.

        That is `value_range` if it is given and the image has more than 8 bits, and otherwise the
        image's `full_range`.
        """
        return value_range if value_range and self.is_deep else self.full_range

    def unmeasured(self, step: int = 1) -> Mask:
        """Return a mask of the values that are missing data, and that statistics must leave out.

        The mask covers every `step`-th row and column. Besides the gaps that the file states, it
        marks floats that are NaN or huge.
        """
        colors = self.colors[::step, ::step]
        marked = np.zeros(colors.shape, bool) if self.gaps is None else self.gaps[::step, ::step]
        if colors.dtype.kind == "f":
            return marked | ~(np.abs(colors) < _LARGEST_DATA)
        return marked

    def sample(self, pixels: int) -> NDArray[np.float64]:
        """Return about `pixels` pixels from an even grid over the image, as `[pixels, bands]`.

        Missing values are NaN.
        """
        step = step_for(pixels, self.colors)
        values = np.where(self.unmeasured(step), np.nan, self.colors[::step, ::step])
        return values.astype(np.float64).reshape(-1, self.colors.shape[2])

    def levels(self, value_range: Ranges | None) -> NDArray[np.uint8]:
        """Return the colour bands scaled to 8 bits. Values that the file marks as missing are 0."""
        levels = to_levels(self.colors, self.applied_range(value_range))
        if self.white_is_zero:
            levels = 255 - levels
        return levels if self.gaps is None else levels * ~self.gaps

    def to_image(self, value_range: Ranges | None) -> Image.Image:
        levels = self.levels(value_range)
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(to_levels(self.alpha, self.full_range)))
        return image


class Content(NamedTuple):
    """The image that a file holds, with a remark on any part of the file that was left out.

    `remark` is empty, or completes the sentence "N files ...", as "have several pages" does.
    """

    content: Image.Image | Bands
    remark: str
    turn: Image.Transpose | None = None  # The transposition still needed to make it upright.


def step_for(pixels: int, image: Values) -> int:
    """Return the stride over rows and columns that subsamples `image` to about `pixels` pixels."""
    return math.ceil(math.sqrt(image.shape[0] * image.shape[1] / pixels))


def with_alpha_as_a_band(bands: Bands) -> Bands:
    if bands.alpha is None:
        return bands
    return Bands(np.dstack([bands.colors, bands.alpha]), bands.full_range)


def type_range(dtype: DTypeLike) -> ValueRange:
    """Return the default (black, white) values of a dtype: an integer's limits, or 0 and 1."""
    if np.issubdtype(dtype, np.floating):
        return 0, 1
    limits = np.iinfo(np.dtype(dtype).name)
    return limits.min, limits.max


def to_levels(values: Values, value_range: Ranges) -> NDArray[np.uint8]:
    """Convert values to 8 bits by dividing `value_range` into 256 equal steps.

    Over their full range, 16-bit values thus give their high byte. Values outside the range are
    clipped, and NaN becomes 0.
    """
    if values.dtype == np.uint8 and value_range == (0, 255):
        return values
    low, high = np.array(value_range, np.float64).T
    with np.errstate(over="ignore", invalid="ignore"):
        steps = (values.astype(np.float64) - low) * (256 / (high - low))
        levels: NDArray[np.uint8] = np.nan_to_num(steps.clip(0, 255), copy=False).astype(np.uint8)
    return levels


def deep_bands(image: ImageFile.ImageFile, data: bytes) -> Bands | None:
    """Return the bands of a PNG or PPM with more than 8 bits per value, or None for other images.

    `data` is the file's bytes. Pillow must not have loaded the image's pixels yet.
    """
    if image.format == "PPM":
        return _deep_ppm(image, data)
    if image.format != "PNG" or ";16" not in str(image.tile[0].args):
        return None
    values = np.asarray(image) if image.mode == "I;16" else _deep_color_png(data)
    return Bands.of(values, type_range(np.uint16), has_alpha=image.mode == "RGBA")


def _deep_color_png(data: bytes) -> Values:
    import imagecodecs  # Pillow keeps only the high byte of 16-bit colours.

    return np.asarray(imagecodecs.png_decode(data))


def _deep_ppm(image: ImageFile.ImageFile, data: bytes) -> Bands | None:
    """Return the unscaled bands of a PPM with more than 8 bits per value, or else None.

    A PPM's header states the value of white, and Pillow would rescale the pixels by it. Where that
    would change them, they are read from `data` directly.
    """
    if image.mode == "F":
        return Bands.of(np.asarray(image), type_range(np.float32))
    decoder, _, offset, arguments = image.tile[0]
    if not isinstance(arguments, tuple):  # White is 255 or 65535, so nothing is rescaled.
        return Bands.of(np.asarray(image), type_range(np.uint16)) if image.mode == "I" else None
    white = int(arguments[1])
    if white < 256:
        return None
    shape = image.height, image.width, len(image.getbands())
    if decoder == "ppm_plain":
        values = np.array(data[offset:].split()[: np.prod(shape)], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", int(np.prod(shape)), offset)
    return Bands.of(values.reshape(shape), (0, white))
