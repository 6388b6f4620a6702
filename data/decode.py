"""Pillow's reading of a file: the reference for what each image shows, and which are unusable."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from mocofast.data.config import ValueRange
from mocofast.data.images.bands import Bands, deep_bands
from mocofast.data.images.errors import UnusableImage, not_an_image, require_size
from mocofast.data.images.metadata import JPEG_END, JPEG_START, exif_turn, with_less_metadata
from mocofast.data.images.tiff import TIFF_STARTS, read_tiff

Pixels = NDArray[np.uint8]

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "PPM")
_FILLED_ENDS = [filler * 64 + JPEG_END for filler in (b"\0", b"\xaa")]

# `data.max_pixels` is the limit. Pillow's own can only be turned off for the whole process.
Image.MAX_IMAGE_PIXELS = None
# Pillow warns of each odd tag, without naming the file. They do not change the picture.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class Picture(NamedTuple):
    pixels: Pixels  # Upright RGB, [H, W, 3].
    kind: str  # Such as "JPEG RGB".
    deep: Bands | None  # The stored values, if they have more than 8 bits.
    remark: str  # What of the file was left out, if anything.


def decode(data: bytes, max_pixels: int, value_range: ValueRange | None = None) -> Pixels:
    return read_picture(data, max_pixels, value_range).pixels


def read_picture(data: bytes, max_pixels: int, value_range: ValueRange | None = None) -> Picture:
    """What a viewer shows. It passes over broken metadata and a missing end marker."""
    try:
        return _read(data, max_pixels, value_range)
    except UnusableImage:
        for attempt in dict.fromkeys([data, *with_less_metadata(data)]):
            with suppress(UnusableImage):
                if attempt != data:
                    return _read(attempt, max_pixels, value_range)
            with suppress(UnusableImage):
                if attempt.startswith(JPEG_START) and not attempt.endswith(JPEG_END):
                    # If only the end marker is missing, no filler before it changes the picture.
                    first, second = (_read(attempt + end, max_pixels, None) for end in _FILLED_ENDS)
                    if np.array_equal(first.pixels, second.pixels):
                        return first
        raise


def plain_jpeg_size(data: bytes, max_pixels: int) -> tuple[int, int] | None:
    """Height and width of a whole, upright, RGB or grey JPEG: the kind all decoders agree on."""
    if not (data.startswith(JPEG_START) and data.endswith(JPEG_END)):
        return None
    try:
        image = _open(data, max_pixels)
    except Exception:  # `decode` gives the reason, or finds a way.
        return None
    plain = image.format == "JPEG" and image.mode in ("RGB", "L") and exif_turn(image) is None
    return (image.height, image.width) if plain else None


def _open(data: bytes, max_pixels: int) -> ImageFile.ImageFile:
    """Reads the header only."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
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
    except Exception as error:  # The parsers raise many kinds on damaged files.
        raise UnusableImage(f"damaged: {error}") from error


def _read(data: bytes, max_pixels: int, value_range: ValueRange | None) -> Picture:
    if not data:
        raise UnusableImage("an empty file")
    with _errors_as_reasons(data):
        if data.startswith(TIFF_STARTS):
            file_format = "TIFF"
            content, remark, turn = read_tiff(data, max_pixels)
        else:
            opened = _open(data, max_pixels)
            file_format, remark = str(opened.format), ""
            content = deep_bands(opened, data) or opened
            # Reading a PNG's EXIF can load its pixels, and would hide their errors.
            opened.load()
            turn = exif_turn(opened)

        if isinstance(content, Bands):
            image = content.to_image(value_range)
            kind = f"{file_format} {image.mode} {content.colors.dtype.name}"
            deep = content if content.is_deep else None
        else:
            image, kind, deep = content, f"{file_format} {content.mode}", None
        if turn is not None:
            image = image.transpose(turn)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return Picture(pixels, kind, deep, remark)
