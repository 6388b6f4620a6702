"""A picture that a viewer shows is usable, whatever its metadata."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin, TiffTags

from mocofast.data.images.errors import UnusableImage
from tests.data.backends.test_files import IMAGE, RGB, encode, jpeg, load_all, oriented
from tests.support import decode, mean_error

JUNK_EXIF = b"Exif\0\0no TIFF header here"
# Orientation 6, beside a text tag that is stored as a fraction.
ODD_TAGS = struct.pack("<HHIIHHII", 271, 5, 1, 38, 274, 3, 1, 6) + struct.pack("<III", 0, 1, 2)
ODD_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + ODD_TAGS
PLAIN_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x01\0" + struct.pack("<HHIII", 296, 3, 1, 2, 0)
ON_ITS_SIDE = Image.fromarray(np.rot90(RGB))


def with_segment(file, marker, content):
    return (
        file[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content + file[2:]
    )


def with_chunk(file, kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)
    return file[:33] + chunk + file[33:]


def broken_metadata():
    png, turned = encode(IMAGE, "PNG"), jpeg(ON_ITS_SIDE, exif=ODD_EXIF)
    avif = encode(IMAGE, "AVIF", quality=100, subsampling="4:4:4", exif=PLAIN_EXIF)
    text_xmp = TiffImagePlugin.ImageFileDirectory_v2()
    text_xmp.tagtype[700], text_xmp[700] = TiffTags.ASCII, "text, where bytes belong"
    return {
        "junk.avif": avif.replace(b"II*\0", b"junk"),
        "xmp.tif": encode(IMAGE, "TIFF", tiffinfo=text_xmp),
        "junk.jpg": jpeg(exif=JUNK_EXIF, dpi=(72, 72)),
        "junk, no dpi.jpg": jpeg(exif=JUNK_EXIF),
        "junk, no end.jpg": jpeg(exif=JUNK_EXIF, dpi=(72, 72))[:-2],
        "junk.png": encode(IMAGE, "PNG", exif=JUNK_EXIF),
        "junk.webp": encode(IMAGE, "WEBP", exif=JUNK_EXIF, lossless=True),
        "cut exif.jpg": jpeg(exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"),
        "turned.jpg": turned,
        "turned.png": encode(ON_ITS_SIDE, "PNG", exif=ODD_EXIF),
        "turned.webp": encode(ON_ITS_SIDE, "WEBP", exif=ODD_EXIF, lossless=True),
        "orientation 0.jpg": oriented(0, RGB),
        "orientation 9.jpg": oriented(9, RGB),
        "cut profile.jpg": with_segment(jpeg(), 0xE2, b"ICC_PROFILE\0"),
        "cut profile, turned.jpg": with_segment(turned, 0xE2, b"ICC_PROFILE\0"),
        "cut jfif.jpg": with_segment(jpeg(), 0xE0, b"JFIF\0"),
        "junk mpo.jpg": with_segment(jpeg(), 0xE2, b"MPF\0junk"),
        "wrong checksum.png": with_chunk(png, b"tEXt", b"a\0b", checksum=0),
        "long text.png": with_chunk(png, b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
        "cut dpi.png": with_chunk(png, b"pHYs", b"\0"),
    }


def test_broken_metadata_costs_no_picture_and_no_orientation(open_loader, tmp_path):
    for name, content in broken_metadata().items():
        (tmp_path / name).write_bytes(content)
    loader = open_loader(tmp_path)
    views = load_all(loader)
    assert views.unusable == []
    for sample, (view,) in enumerate(views.pixels):
        assert mean_error(view, RGB) < 2, loader.source.name(sample)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "avif"])
def test_each_orientation_is_applied_once_as_pillow_applies_it(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        IMAGE.crop((0, 0, 32, 20)).save(path, exif=exif)
        with path.open("rb") as file:
            wanted = ImageOps.exif_transpose(Image.open(file))
        assert wanted.size == ((32, 20) if orientation < 5 else (20, 32))
        assert np.array_equal(decode(path.read_bytes(), 10**6), wanted)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><p>404", "a web page"),
        (bytes(128) + b"DICM", "DICOM"),
        (encode(IMAGE, "JPEG2000"), "JPEG 2000"),
    ],
    ids=range(5),
)
def test_what_is_no_picture_is_named_for_what_it_is(content, kind):
    with pytest.raises(UnusableImage, match=kind):
        decode(content, 10**6)
