"""Reading an image's EXIF orientation, and stripping broken metadata so that it can be decoded."""

import re
from collections.abc import Iterator

from PIL import ExifTags, Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
PNG_START = b"\x89PNG\r\n\x1a\n"

# The transposition that makes an image upright, for each EXIF orientation that needs one.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# Adobe's segment 0xEE does not count as metadata, because it states the colour space.
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE} - {0xEE}
_JPEG_START_OF_SCAN = 0xDA


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that makes the image upright by its EXIF, or None if there is none.

    Only the orientation tag is read, whereas `ImageOps.exif_transpose` fails if any other tag is
    broken. An unreadable orientation gives None.
    """
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    # Pillow raises many kinds of error on broken EXIF. Viewers show such a file unrotated.
    except Exception:
        return None


def with_less_metadata(data: bytes) -> Iterator[bytes]:
    """Yield copies of an image file with metadata removed, for retrying a decode that has failed.

    A JPEG or PNG comes first with only its EXIF left, and then with no metadata at all. An AVIF
    comes once, with its EXIF disabled.
    """
    # An AVIF decoder skips items of an unknown type, so renaming the EXIF item disables it.
    if data.startswith(b"ftyp", 4):
        yield re.sub(rb"(?s)(infe.{8})Exif", rb"\1skip", data, count=1)
    for keep_exif in (True, False):
        if data.startswith(JPEG_START):
            yield b"".join(_jpeg_segments(data, keep_exif))
        elif data.startswith(PNG_START):
            yield b"".join(_png_chunks(data, keep_exif))


def _jpeg_segments(data: bytes, keep_exif: bool) -> Iterator[bytes]:
    yield JPEG_START
    start = len(JPEG_START)
    while start + 4 <= len(data) and data[start] == 0xFF:
        marker = data[start + 1]
        if marker == _JPEG_START_OF_SCAN:
            break
        segment = data[start : start + 2 + int.from_bytes(data[start + 2 : start + 4])]
        if marker not in _JPEG_METADATA_MARKERS or (keep_exif and segment[4:8] == b"Exif"):
            yield segment
        start += len(segment)
    yield data[start:]


def _png_chunks(data: bytes, keep_exif: bool) -> Iterator[bytes]:
    yield PNG_START
    start = len(PNG_START)
    while start < len(data):
        # A chunk has 4 bytes of length, 4 of type, its content, and 4 bytes of checksum.
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
        if chunk[4:8] in _PNG_PICTURE_CHUNKS or (keep_exif and chunk[4:8] == b"eXIf"):
            yield chunk
        start += len(chunk)
