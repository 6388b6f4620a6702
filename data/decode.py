"""Decoding image files on the CPU.

This is the reference for every backend: it defines the pixels that each file gives, and which files
are unusable.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from mocofast.data.config import DataConfig, Ranges
from mocofast.data.images.arrays import NPY_START, read_npy, wrong_bands
from mocofast.data.images.bands import (
    SHOWN_CHANNELS,
    Bands,
    Content,
    Mask,
    deep_bands,
    type_range,
    with_alpha_as_a_band,
)
from mocofast.data.images.dicom import is_dicom, read_dicom
from mocofast.data.images.errors import (
    NEEDS_AN_EXTRA,
    UnusableImage,
    library_for,
    not_an_image,
    require_size,
)
from mocofast.data.images.metadata import JPEG_END, JPEG_START, exif_turn, with_less_metadata
from mocofast.data.images.reduced import Reduction, reduce_, upright_size
from mocofast.data.images.tiff import TIFF_STARTS, read_tiff

Pixels = NDArray[np.uint8]
# Maps an image's height and width to the largest factor by which it may be downscaled.
MayShrink = Callable[[int, int], float]

_HEIC_STARTS = b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "PPM")
_FILLED_ENDS = [filler * 64 + JPEG_END for filler in (b"\0", b"\xaa")]

# `data.max_pixels` replaces Pillow's size limit, which can only be turned off process-wide.
Image.MAX_IMAGE_PIXELS = None
# Pillow warns about each malformed tag, without naming the file. Such tags do not affect the
# pixels.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class Picture(NamedTuple):
    """A decoded 8-bit image, with details of the file that it came from."""

    pixels: Pixels  # [H, W, channels], with the file's orientation tag applied.
    kind: str  # The file's format and colour mode, such as "JPEG RGB".
    deep: Bands | None  # The stored values, if they have more than 8 bits.
    remark: str  # Which part of the file was left out, such as further pages. Empty if none was.
    reduction: Reduction | None = None  # How the decoder downscaled the image, if it did.


def read_picture(
    data: bytes,
    max_pixels: int,
    value_range: Ranges | None = None,
    channels: int = 3,
    may_shrink: MayShrink | None = None,
    first_channel: bool = False,
) -> Picture:
    """Decode an image file to 8-bit pixels, as a viewer would show it, or raise `UnusableImage`.

    Broken metadata and a JPEG's missing end marker are tolerated. A JPEG may be decoded at a lower
    resolution, by up to the factor `may_shrink(height, width)`. `first_channel` stands for
    `data.tiff_channels=first`.
    """
    try:
        return _read(data, max_pixels, value_range, channels, may_shrink, first_channel)
    except UnusableImage:
        for attempt in dict.fromkeys([data, *with_less_metadata(data)]):
            with suppress(UnusableImage):
                if attempt != data:
                    return _read(attempt, max_pixels, value_range, channels)
            with suppress(UnusableImage):
                if attempt.startswith(JPEG_START) and not attempt.endswith(JPEG_END):
                    # Decode with two different fillers before the end marker. If the results are
                    # equal, no pixel data is missing.
                    first, second = (
                        _read(attempt + end, max_pixels, None, channels) for end in _FILLED_ENDS
                    )
                    if np.array_equal(first.pixels, second.pixels):
                        return first
        raise


def picture_of(data: bytes, config: DataConfig) -> Picture:
    """Decode a file at its full size, as a run with this config sees it."""
    decoding = config.max_pixels, config.value_range, config.channels
    return read_picture(data, *decoding, first_channel=config.first_channel)


def read_gaps(
    data: bytes, max_pixels: int, channels: int, first_channel: bool = False
) -> Mask | None:
    """Return a mask of the pixels that a usable file marks as having no data, or that are NaN.

    The mask has the shape of the decoded image. The result is None for a kind of file that cannot
    mark such pixels.
    """
    if not (is_dicom(data) or data.startswith((*TIFF_STARTS, NPY_START))):
        return None
    _, (content, _, turn) = _content(data, max_pixels, None, channels, first_channel)
    if not isinstance(content, Bands):
        return None
    gaps = _turned(content.unmeasured().astype(np.uint8), turn).astype(bool)
    if gaps.shape[2] != channels:  # The image is converted from grey to RGB, or the reverse.
        gaps = gaps.any(axis=2, keepdims=True).repeat(channels, axis=2)
    return gaps


def plain_jpeg_size(data: bytes, max_pixels: int) -> tuple[int, int] | None:
    """Return the height and width of a plain JPEG, or None for any other file.

    A plain JPEG is complete, is RGB or grey, and needs no EXIF rotation or flip. All decoders agree
    on such files.
    """
    if not (data.startswith(JPEG_START) and data.endswith(JPEG_END)):
        return None
    try:
        image = _open(data, max_pixels)
    except Exception:  # `read_picture` will either recover the image or report why it cannot.
        return None
    plain = image.format == "JPEG" and image.mode in ("RGB", "L") and exif_turn(image) is None
    return (image.height, image.width) if plain else None


def _open(data: bytes, max_pixels: int) -> ImageFile.ImageFile:
    """Open an image with Pillow and check its size. Only the header is read."""
    formats = _FORMATS
    if data.startswith(_HEIC_STARTS, 4) and b"avif" not in data[:32]:
        library_for("HEIC", "pillow_heif", extra="heic").register_heif_opener()
        formats = ("HEIF",)
    image = Image.open(io.BytesIO(data), formats=formats)
    require_size(image.width, image.height, max_pixels)
    return image


@contextmanager
def _errors_as_reasons(data: bytes) -> Iterator[None]:
    """Turn any error from decoding `data` into an `UnusableImage` that gives the reason."""
    try:
        yield
    except UnusableImage:
        raise
    except UnidentifiedImageError as error:
        raise not_an_image(data) from error
    except ModuleNotFoundError as error:
        raise UnusableImage(f"it is in a format {NEEDS_AN_EXTRA} {error.name}") from error
    except Exception as error:  # The parsers raise many kinds of error on damaged files.
        raise UnusableImage(" ".join(f"damaged: {error}".split())) from error


def _read(
    data: bytes,
    max_pixels: int,
    value_range: Ranges | None,
    channels: int,
    may_shrink: MayShrink | None = None,
    first_channel: bool = False,
) -> Picture:
    if not data:
        raise UnusableImage("an empty file")
    with _errors_as_reasons(data):
        file_format, (content, remark, turn) = _content(
            data, max_pixels, value_range, channels, first_channel
        )
        reduction = None
        if may_shrink and isinstance(content, JpegImageFile):
            reduction = reduce_(content, turn, may_shrink(*upright_size(content, turn)))
        if channels in SHOWN_CHANNELS:
            image = content.to_image(value_range) if isinstance(content, Bands) else content
            pixels, mode = as_shown(image, turn, channels), image.mode
        else:
            assert isinstance(content, Bands)
            pixels, mode = _band_by_band(content, value_range, turn, channels), f"{channels} bands"
    if not isinstance(content, Bands):
        return Picture(pixels, f"{file_format} {mode}", None, remark, reduction)
    # A DICOM file's own display window may clip most of its values on purpose. So its stored values
    # are not passed on for a check of the range, unless the user has set one.
    has_range = content.is_deep and (file_format != "DICOM" or value_range)
    kind = f"{file_format} {mode} {content.colors.dtype.name}"
    return Picture(pixels, kind, content if has_range else None, remark)


def _content(
    data: bytes,
    max_pixels: int,
    value_range: Ranges | None,
    channels: int,
    first_channel: bool = False,
) -> tuple[str, Content]:
    """Parse a file, and return the name of its format and its image content.

    For 1 or 3 `channels`, the content is what a viewer would show. Otherwise it has all the bands.
    """
    is_shown = channels in SHOWN_CHANNELS
    if is_dicom(data):  # This test comes first, since some DICOM files are also valid TIFFs.
        return "DICOM", Content(*read_dicom(data, max_pixels, value_range is not None))
    if data.startswith(TIFF_STARTS):
        return "TIFF", read_tiff(data, max_pixels, channels, first_channel)
    if data.startswith(NPY_START):
        values = read_npy(data, max_pixels, SHOWN_CHANNELS if is_shown else [channels])
        return "NPY", Content(Bands(values, type_range(values.dtype)), "")
    image = _open(data, max_pixels)
    bands = deep_bands(image, data)
    # A JPEG is loaded later, so that it can still be decoded at a lower resolution.
    if not isinstance(image, JpegImageFile):
        image.load()  # Reading a PNG's EXIF can load its pixels, and would hide their errors.
    if not is_shown:
        bands = (
            with_alpha_as_a_band(bands)
            if bands
            else Bands(np.atleast_3d(np.array(image)), (0, 255))
        )
    return str(image.format), Content(bands or image, "", exif_turn(image))


def as_shown(image: Image.Image, turn: Image.Transpose | None, channels: int) -> Pixels:
    """Convert a Pillow image to a uint8 `[H, W, channels]` array, in RGB or in grey.

    `turn` is applied to make the image upright, and transparent parts are laid over white.
    """
    image.load()  # Load explicitly, since the conversion to NumPy would hide a decoder's error.
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def _band_by_band(
    bands: Bands, value_range: Ranges | None, turn: Image.Transpose | None, channels: int
) -> Pixels:
    if bands.colors.shape[2] != channels:
        raise wrong_bands(bands.colors.shape[2], channels)
    return np.ascontiguousarray(_turned(bands.levels(value_range), turn))


def _turned(levels: Pixels, turn: Image.Transpose | None) -> Pixels:
    if turn is None:
        return levels
    planes = (Image.fromarray(plane).transpose(turn) for plane in levels.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane) for plane in planes])
