"""An image's stored values, at their own depth, and how they become 8-bit levels."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image, ImageFile

from mocofast.data.config import Ranges, ValueRange

Values = NDArray[Any]
Mask = NDArray[np.bool_]

SHOWN_CHANNELS = (1, 3)  # With other counts of channels, a file's bands are taken as they are.
# Float rasters that state no nodata value mark their gaps with NaN, or with their type's extremes.
_LARGEST_DATA = np.float64(1e30)


@dataclass(frozen=True)
class Bands:
    """`full_range` is what the file's type spans. `alpha` is `[H, W]`, in that range too."""

    colors: Values  # [H, W, bands]. For `to_image`, they are 1 or 3.
    full_range: ValueRange
    alpha: Values | None = None
    white_is_zero: bool = False
    gaps: Mask | None = None  # Shaped as `colors`: where the file says that it has no data.

    @classmethod
    def of(cls, values: Values, full_range: ValueRange, has_alpha: bool = False) -> "Bands":
        """From `[H, W]` or `[H, W, bands]`. A fourth band that is not alpha is dropped."""
        values = np.atleast_3d(values)
        colors = values[..., : 3 if values.shape[2] >= 3 else 1]
        return cls(colors, full_range, values[..., -1] if has_alpha else None)

    @property
    def is_deep(self) -> bool:
        return self.colors.itemsize > 1

    def applied_range(self, value_range: Ranges | None) -> Ranges:
        return value_range if value_range and self.is_deep else self.full_range

    def unmeasured(self, step: int = 1) -> Mask:
        """Mark what no statistic may count, in every `step`-th row and column."""
        colors = self.colors[::step, ::step]
        marked = np.zeros(colors.shape, bool) if self.gaps is None else self.gaps[::step, ::step]
        if colors.dtype.kind == "f":
            return marked | ~(np.abs(colors) < _LARGEST_DATA)
        return marked

    def sample(self, pixels: int) -> NDArray[np.float64]:
        """Return about so many pixels from all over the image: `[pixels, bands]`, NaN in gaps."""
        step = step_for(pixels, self.colors)
        values = np.where(self.unmeasured(step), np.nan, self.colors[::step, ::step])
        return values.astype(np.float64).reshape(-1, self.colors.shape[2])

    def levels(self, value_range: Ranges | None) -> NDArray[np.uint8]:
        """Return the colours with 8 bits. Gaps are black."""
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
    """What a file holds. `remark` says what was left out, and completes "N files ..."."""

    content: Image.Image | Bands
    remark: str
    turn: Image.Transpose | None = None  # What has yet to turn it upright.


def step_for(pixels: int, image: Values) -> int:
    """Return the distance between rows, and between columns, that leaves about so many pixels."""
    return math.ceil(math.sqrt(image.shape[0] * image.shape[1] / pixels))


def with_alpha_as_a_band(bands: Bands) -> Bands:
    if bands.alpha is None:
        return bands
    return Bands(np.dstack([bands.colors, bands.alpha]), bands.full_range)


def type_range(dtype: DTypeLike) -> ValueRange:
    """Integers span their type, and floats 0 to 1."""
    if np.issubdtype(dtype, np.floating):
        return 0, 1
    limits = np.iinfo(np.dtype(dtype).name)
    return limits.min, limits.max


def to_levels(values: Values, value_range: Ranges) -> NDArray[np.uint8]:
    """The range in 256 equal steps, so that 16 bits give their high byte. NaN is black."""
    if values.dtype == np.uint8 and value_range == (0, 255):
        return values
    low, high = np.array(value_range, np.float64).T
    with np.errstate(over="ignore", invalid="ignore"):
        steps = (values.astype(np.float64) - low) * (256 / (high - low))
        levels: NDArray[np.uint8] = np.nan_to_num(steps.clip(0, 255), copy=False).astype(np.uint8)
    return levels


def deep_bands(image: ImageFile.ImageFile, data: bytes) -> Bands | None:
    """The bands of a PNG or PPM of more than 8 bits. The image must not be loaded yet."""
    if image.format == "PPM":
        return _deep_ppm(image, data)
    if image.format != "PNG" or ";16" not in str(image.tile[0].args):
        return None
    values = np.asarray(image) if image.mode == "I;16" else _deep_color_png(data)
    return Bands.of(values, type_range(np.uint16), has_alpha=image.mode == "RGBA")


def _deep_color_png(data: bytes) -> Values:
    import imagecodecs  # Pillow keeps only the high bytes.

    return np.asarray(imagecodecs.png_decode(data))


def _deep_ppm(image: ImageFile.ImageFile, data: bytes) -> Bands | None:
    """Its header states the value of white, to which Pillow would rescale it."""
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
