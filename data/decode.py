"""The host's reading of a file: the reference for what each image shows, and which are unusable."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from mocofast.data.config import Ranges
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
MayShrink = Callable[[int, int], float]

_HEIC_STARTS = b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "PPM")
_FILLED_ENDS = [filler * 64 + JPEG_END for filler in (b"\0", b"\xaa")]

# `data.max_pixels` is the limit. Pillow's own can only be turned off for the whole process.
Image.MAX_IMAGE_PIXELS = None
# Pillow warns of each odd tag, without naming the file. They do not change the picture.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class Picture(NamedTuple):
    pixels: Pixels  # Upright, [H, W, channels].
    kind: str  # Such as "JPEG RGB".
    deep: Bands | None  # The stored values, if they have more than 8 bits.
    remark: str  # What of the file was left out, if anything.
    reduction: Reduction | None = None  # If the pixels are fewer than the file's.


def read_picture(
    data: bytes,
    max_pixels: int,
    value_range: Ranges | None = None,
    channels: int = 3,
    may_shrink: MayShrink | None = None,
    first_channel: bool = False,
) -> Picture:
    """What a viewer shows. It passes over broken metadata and a missing end marker.

    A JPEG may come out smaller, by as much as `may_shrink` allows for its height and width.
    `first_channel` is `data.tiff_channels=first`.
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
                    # If only the end marker is missing, no filler before it changes the picture.
                    first, second = (
                        _read(attempt + end, max_pixels, None, channels) for end in _FILLED_ENDS
                    )
                    if np.array_equal(first.pixels, second.pixels):
                        return first
        raise


def read_gaps(data: bytes, max_pixels: int, channels: int) -> Mask | None:
    """Return where a usable file has no data, shaped as its picture's pixels. NaN counts too."""
    if not (is_dicom(data) or data.startswith((*TIFF_STARTS, NPY_START))):
        return None
    _, (content, _, turn) = _content(data, max_pixels, None, channels)
    if not isinstance(content, Bands):
        return None
    gaps = _turned(content.unmeasured().astype(np.uint8), turn).astype(bool)
    if gaps.shape[2] != channels:  # Grey is shown as RGB, or the reverse.
        gaps = gaps.any(axis=2, keepdims=True).repeat(channels, axis=2)
    return gaps


def plain_jpeg_size(data: bytes, max_pixels: int) -> tuple[int, int] | None:
    """Height and width of a whole, upright, RGB or grey JPEG: the kind all decoders agree on."""
    if not (data.startswith(JPEG_START) and data.endswith(JPEG_END)):
        return None
    try:
        image = _open(data, max_pixels)
    except Exception:  # `read_picture` gives the reason, or finds a way.
        return None
    plain = image.format == "JPEG" and image.mode in ("RGB", "L") and exif_turn(image) is None
    return (image.height, image.width) if plain else None


def _open(data: bytes, max_pixels: int) -> ImageFile.ImageFile:
    """Reads the header only."""
    formats = _FORMATS
    if data.startswith(_HEIC_STARTS, 4) and b"avif" not in data[:32]:
        library_for("HEIC", "pillow_heif", extra="heic").register_heif_opener()
        formats = ("HEIF",)
    image = Image.open(io.BytesIO(data), formats=formats)
    require_size(image.width, image.height, max_pixels)
    return image


@contextmanager
def _errors_as_reasons(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnusableImage:
        raise
    except UnidentifiedImageError as error:
        raise not_an_image(data) from error
    except ModuleNotFoundError as error:
        raise UnusableImage(f"it is in a format {NEEDS_AN_EXTRA} {error.name}") from error
    except Exception as error:  # The parsers raise many kinds on damaged files.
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
    # A DICOM's own window may rightly clip most of it, so no range is looked for.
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
    """The file's format, and what it holds: for a viewer, or else with all of its bands."""
    is_shown = channels in SHOWN_CHANNELS
    if is_dicom(data):  # First, since some are TIFFs too.
        return "DICOM", Content(*read_dicom(data, max_pixels, value_range is not None))
    if data.startswith(TIFF_STARTS):
        return "TIFF", read_tiff(data, max_pixels, channels, first_channel)
    if data.startswith(NPY_START):
        values = read_npy(data, max_pixels, SHOWN_CHANNELS if is_shown else [channels])
        return "NPY", Content(Bands(values, type_range(values.dtype)), "")
    image = _open(data, max_pixels)
    bands = deep_bands(image, data)
    if not isinstance(image, JpegImageFile):  # That may yet be asked to come out smaller.
        image.load()  # Reading a PNG's EXIF can load its pixels, and would hide their errors.
    if not is_shown:
        bands = (
            with_alpha_as_a_band(bands)
            if bands
            else Bands(np.atleast_3d(np.array(image)), (0, 255))
        )
    return str(image.format), Content(bands or image, "", exif_turn(image))


def as_shown(image: Image.Image, turn: Image.Transpose | None, channels: int) -> Pixels:
    """Upright, on white, and in RGB or in grey."""
    image.load()  # NumPy would hide a decoder's error.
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
