"""Reading a segmentation mask, in which each pixel holds the number of its class."""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from mocofast.data.images.errors import UnusableImage, require_size

IGNORED = 255  # Pixels with this number have no class.

Colour = tuple[int, ...]
_FORMATS = "PNG", "TIFF", "BMP", "GIF", "PPM", "WEBP", "JPEG"


class Mask(NamedTuple):
    classes: NDArray[np.int32]  # Each pixel's class number, [H, W], with EXIF orientation applied.
    colours: dict[int, Colour]  # In a palette file, the colour of each number that it uses.


def read_mask(data: bytes, max_pixels: int) -> Mask:
    """Decode a segmentation mask, or raise `UnusableImage` with the reason why it cannot be used.

    In a palette image, the class numbers are the palette indices, and not the colours.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        require_size(image.width, image.height, max_pixels)
        is_lossy = image.format == "JPEG" or (image.format == "WEBP" and b"VP8L" not in data[:4096])
        upright = ImageOps.exif_transpose(image)
        values = np.asarray(upright)
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnusableImage("it cannot be read as an image") from error
    if is_lossy:
        raise UnusableImage("its lossy compression has changed the class numbers. Save it as PNG")
    if values.ndim == 3:
        grey = values[..., : 3 if upright.mode in ("RGB", "RGBA") else 1]
        if upright.mode not in ("RGB", "RGBA", "LA", "PA") or (grey != grey[..., :1]).any():
            raise UnusableImage(
                "it holds colours, and nothing says which class each one means. Save the class "
                "numbers as a greyscale or palette PNG"
            )
        values = grey[..., 0]
    if not ((values >= 0) & (values < 2**16) & (values % 1 == 0)).all():
        raise UnusableImage("it holds values that are not whole numbers from 0 to 65,535")
    classes = values.astype(np.int32)
    palette = upright.getpalette() or [] if upright.mode[0] == "P" else []
    used = np.unique(classes).tolist() if palette else []
    return Mask(classes, {number: tuple(palette[3 * number : 3 * number + 3]) for number in used})
