"""An image's metadata, which may be broken while its picture is whole."""

import re
from collections.abc import Iterator

from PIL import ExifTags, Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
PNG_START = b"\x89PNG\r\n\x1a\n"

# What turns an image upright, for each EXIF orientation that is not upright.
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
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE} - {0xEE}  # Adobe's 0xEE has the colour space.
_JPEG_START_OF_SCAN = 0xDA


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Only the orientation is read. `ImageOps.exif_transpose` also needs every other tag sound."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises many kinds. Viewers show such a file as it is.
        return None


def with_less_metadata(data: bytes) -> Iterator[bytes]:
    """The file with only its EXIF left, and then with no metadata at all."""
    if data.startswith(b"ftyp", 4):  # AVIF, whose decoder skips an item of an unknown type.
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
        # Its length, its type, its content and a checksum.
        chunk = data[start : start + 12 + int.from_bytes(data[start : start + 4])]
        if chunk[4:8] in _PNG_PICTURE_CHUNKS or (keep_exif and chunk[4:8] == b"eXIf"):
            yield chunk
        start += len(chunk)
