"""Pillow's reading of a file: the reference for what each image shows, and which are unusable."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

Pixels = NDArray[np.uint8]

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_FILLED_ENDS = [filler * 64 + _JPEG_END for filler in (b"\0", b"\xaa")]

# `data.max_pixels` is the limit. Pillow's own can only be turned off for the whole process.
Image.MAX_IMAGE_PIXELS = None


class UnusableImage(Exception):
    """The message is the reason."""


@contextmanager
def open_image(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Read the header only. Whatever goes wrong with the image in the block makes it unusable."""
    if not data:
        raise UnusableImage("an empty file")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise UnusableImage(
                f"{image.width} x {image.height} is over data.max_pixels ({max_pixels:,})"
            )
        yield image
    except UnusableImage:
        raise
    except UnidentifiedImageError as error:
        raise UnusableImage("not an image") from error
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files.
        raise UnusableImage(f"damaged: {error}") from error


def decode(data: bytes, max_pixels: int) -> Pixels:
    """The upright RGB picture, `[H, W, 3]`."""
    try:
        return _decode(data, max_pixels)
    except UnusableImage:
        if data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
            # If only the end marker is missing, no filler before it can change the picture.
            with suppress(UnusableImage):
                first, second = (_decode(data + end, max_pixels) for end in _FILLED_ENDS)
                if np.array_equal(first, second):
                    return first
        raise


def _decode(data: bytes, max_pixels: int) -> Pixels:
    with open_image(data, max_pixels) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would convert to white.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def plain_jpeg_size(data: bytes, max_pixels: int) -> tuple[int, int] | None:
    """Height and width of a whole, upright, RGB or grey JPEG: the kind all decoders agree on."""
    if not (data.startswith(_JPEG_START) and data.endswith(_JPEG_END)):
        return None
    with open_image(data, max_pixels) as image:
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) in (0, 1)
        plain = image.format == "JPEG" and image.mode in ("RGB", "L") and upright
        return (image.height, image.width) if plain else None
