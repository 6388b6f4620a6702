"""Files of more than 8 bits, or of more than three bands, as tifffile and libpng write them."""

import io
from itertools import product

import numpy as np
import pytest
from PIL import Image

from mocofast import Config, UsageError
from mocofast.data.decode import read_picture
from mocofast.data.images.errors import UnusableImage
from tests.data.backends.test_files import GREY, RGB, as_rgb, encode, load_all
from tests.support import decode

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")

LIMIT = 10**6
# For each type, a range that real data has.
RANGES = {
    "uint16": (0, 4095),
    "int16": (-1000, 3000),
    "uint32": (0, 4_000_000_000),
    "int32": (0, 255),
    "float16": (-1, 1),
    "float32": (0, 10000),
    "float64": (250, 320),
}


def spread(pixels, dtype, value_range=None):
    low, high = value_range or RANGES[dtype]
    return (low + pixels / 255 * (high - low)).astype(dtype)


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def assert_shows(pixels, wanted, why=None):
    assert np.abs(np.asarray(pixels, int) - wanted).max() <= 1, why


@pytest.mark.parametrize("dtype", RANGES)
def test_the_range_applies_however_a_tiff_is_laid_out(dtype):
    grey, color = spread(GREY, dtype), spread(RGB, dtype)
    four = np.dstack([color, grey])
    layouts = {
        "grey": (grey, {}),
        "rgb": (color, {"photometric": "rgb"}),
        "planes": (np.moveaxis(color, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        "three bands": (color, {"photometric": "minisblack", "planarconfig": "contig"}),
        "rgb and infrared": (four, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        "infrared called alpha": (four, {"photometric": "rgb"}),
        "four bands": (four, {"photometric": "minisblack", "planarconfig": "contig"}),
    }
    storage = [{}, {"compression": "lzw"}, {"compression": "zlib", "tile": (16, 16)}]
    storage += [{"bigtiff": True}, {"rowsperstrip": 5}]
    for name, how, order in product(layouts, storage, "<>"):
        values, options = layouts[name]
        file = tiff(values, byteorder=order, **options, **how)
        wanted = as_rgb(GREY) if name == "grey" else RGB
        assert_shows(decode(file, LIMIT, RANGES[dtype]), wanted, (name, how, order))


@pytest.mark.parametrize("dtype", ["int8", *RANGES])
def test_without_a_range_integers_span_their_type_and_floats_0_to_1(dtype):
    limits = (0, 1) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert_shows(decode(tiff(spread(GREY, dtype, limits)), LIMIT), as_rgb(GREY))
    assert_shows(decode(tiff(spread(RGB, dtype, limits), photometric="rgb"), LIMIT), RGB)


def test_16_bits_give_their_high_byte_as_they_did_in_stored_runs():
    values = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    for file in (tiff(values), imagecodecs.png_encode(values)):
        assert np.array_equal(decode(bytes(file), LIMIT)[..., 0], values >> 8)


def twelve_bit_files():
    """Each with the picture that it shows in the range 0 to 4095."""
    grey, color = spread(GREY, "uint16"), spread(RGB, "uint16")
    opaque = np.tile([True] * 16 + [False] * 16, (32, 1))
    alpha, over_white = (65535 * opaque).astype(np.uint16), np.where(as_rgb(opaque), RGB, 255)
    premultiplied = np.dstack([color * as_rgb(opaque), alpha])
    turned = [(274, "H", 1, 6, True)]
    text = " ".join(map(str, color.ravel())).encode()
    return {
        "grey.png": (imagecodecs.png_encode(grey), as_rgb(GREY)),
        "rgb.png": (imagecodecs.png_encode(color), RGB),
        "rgba.png": (imagecodecs.png_encode(np.dstack([color, alpha])), over_white),
        "grey, alpha.png": (
            imagecodecs.png_encode(np.dstack([grey, alpha])),
            as_rgb(np.where(opaque, GREY, 255)),
        ),
        "rgba.tif": (tiff(np.dstack([color, alpha]), photometric="rgb"), over_white),
        "8-bit rgba.tif": (
            tiff(np.dstack([RGB, np.uint8(255) * opaque]), photometric="rgb"),
            over_white,
        ),
        "premultiplied.tif": (tiff(premultiplied, photometric="rgb", extrasamples=[1]), over_white),
        "negative.tif": (tiff(grey, photometric="miniswhite"), as_rgb(255 - GREY)),
        "turned.tif": (tiff(np.rot90(color), photometric="rgb", extratags=turned), RGB),
        "turned, grey.tif": (tiff(np.rot90(grey), extratags=turned), as_rgb(GREY)),
        "turned, double.tif": (tiff(np.rot90(grey).astype(float), extratags=turned), as_rgb(GREY)),
        "float.tif": (tiff(color.astype(np.float32), photometric="rgb"), RGB),
        "full.pgm": (b"P5 32 32 65535\n" + grey.astype(">u2").tobytes(), as_rgb(GREY)),
        "stated.ppm": (b"P6 32 32 8191\n" + color.astype(">u2").tobytes(), RGB),
        "text.ppm": (b"P3 32 32 65535\n" + text, RGB),
        "8 bits are left alone.png": (encode(Image.fromarray(RGB), "PNG"), RGB),
    }


def test_the_range_applies_on_every_backend(open_loader, tmp_path):
    files = twelve_bit_files()
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    loader = open_loader(tmp_path, value_range=(0, 4095))
    views = load_all(loader)
    assert views.unusable == []
    for sample, (view,) in enumerate(views.pixels):
        name = loader.source.name(sample)
        assert_shows(view, files[name][1], name)


def test_values_outside_the_range_are_clipped_and_nan_is_black():
    values = np.float32([[np.nan, -np.inf, -5, 0.5, 7, np.inf, -3e38]])
    assert decode(tiff(values), LIMIT)[0, :, 0].tolist() == [0, 0, 0, 128, 255, 255, 0]


def test_a_fourth_band_that_is_not_alpha_is_dropped_whatever_the_range():
    four = np.dstack([RGB, GREY])
    stated = tiff(four, photometric="rgb", extrasamples=["unspecified"])
    extra_samples, unknown_tag = b"\x52\x01\x03\0\x01\0\0\0", b"\x59\x01\x03\0\x01\0\0\0"
    assert stated.count(extra_samples) == 1
    planes = np.moveaxis(four, 2, 0)
    for file in (
        stated,
        tiff(four, photometric="rgb"),
        tiff(np.dstack([RGB, 0 * GREY]), photometric="rgb"),
        tiff(np.dstack([four, GREY]), photometric="rgb", extrasamples=["unspecified"] * 2),
        stated.replace(extra_samples, unknown_tag),
        tiff(four, photometric="minisblack", planarconfig="contig"),
        tiff(planes, photometric="minisblack", planarconfig="separate"),
        tiff(planes, photometric="rgb", planarconfig="separate", extrasamples=["unspecified"]),
    ):
        picture = read_picture(file, LIMIT, (0, 4095))
        assert np.array_equal(picture.pixels, RGB) and "fourth band" in picture.remark


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((20, 30, 13), {"planarconfig": "contig"}, "13 bands"),
        ((13, 20, 30), {"planarconfig": "separate"}, "13 bands"),
        ((20, 30, 13), {}, "13 bands"),
        ((13, 20, 30), {}, "13 bands"),
        ((20, 30, 2), {"planarconfig": "contig"}, "2 bands"),
        ((20, 30, 13), {"photometric": "rgb", "planarconfig": "contig"}, "13 bands"),
        ((1001, 1000), {}, "max_pixels"),
    ],
    ids=str,
)
def test_what_cannot_be_taken_is_named(shape, options, reason, dtype, capfd):
    with pytest.raises(UnusableImage, match=reason):
        decode(tiff(np.zeros(shape, dtype), **{"photometric": "minisblack", **options}), LIMIT)
    assert capfd.readouterr().err == ""


def test_complex_and_truncated_tiffs_are_named():
    with pytest.raises(UnusableImage, match="complex64"):
        decode(tiff(np.zeros((9, 9), np.complex64)), LIMIT)
    for values in (spread(GREY, "uint16"), spread(GREY, "float64")):
        with pytest.raises(UnusableImage, match="damaged"):
            decode(tiff(values)[:1500], LIMIT)


def test_the_first_of_several_pages_is_used_with_a_remark():
    pages = [Image.fromarray(RGB), Image.fromarray(GREY)]
    picture = read_picture(encode(pages[0], "TIFF", save_all=True, append_images=pages[1:]), LIMIT)
    assert np.array_equal(picture.pixels, RGB) and "several pages" in picture.remark


def test_compressed_deep_tiffs():
    grey = tiff(spread(GREY, "uint16"), compression="lzw")
    color = tiff(spread(RGB, "uint16"), compression="lzw", photometric="rgb")
    assert_shows(decode(grey, LIMIT, (0, 4095)), as_rgb(GREY))
    assert_shows(decode(color, LIMIT, (0, 4095)), RGB)


@pytest.mark.parametrize("value", [[5, 5], [9, 1], [1], [0, 1, 2], 4095, ["a", "b"], [0, np.inf]])
def test_a_range_is_two_rising_numbers(value):
    with pytest.raises(UsageError, match=r"data\.value_range"):
        Config().override({"data.value_range": value})
