"""TIFFs give what their writers read back, and what their tags say about those values."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from mocofast.data.decode import read_picture
from mocofast.data.images.errors import UnusableImage
from tests.data.images.test_depth import tiff
from tests.support import decode, mean_error, picture

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform")

LIMIT = 10**6
GREY = {"photometric": "minisblack"}
TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]


def geotiff(values, overviews=(), mask=None, palette=None, **options):
    """Return the file of `[bands, H, W]`, and what rasterio reads back from it."""
    count, height, width = values.shape
    shape = {"count": count, "height": height, "width": width, "dtype": values.dtype.name}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile(ext=".tif") as memory:
        with memory.open(**{"driver": "GTiff"} | shape | options) as file:
            file.write(values)
            if palette:
                file.write_colormap(1, palette)
            if mask is not None:
                file.write_mask(mask)
            if overviews:
                file.build_overviews(overviews)
        with memory.open() as file:
            return memory.read(), file.read(masked=True)


def random_raster(rng):
    """Return `[bands, H, W]`, a nodata value or None, and the values of black and white."""
    dtype, count = np.dtype(rng.choice(TYPES)), rng.choice([1, 1, 2, 3, 3, 4, 6, 13])
    low, high = {"u": (1, 250), "i": (-120, 120), "f": (-1, 1)}[dtype.kind]
    scale = 100 if dtype.kind != "f" and dtype.itemsize > 1 else 1
    values = rng.uniform(low * scale, high * scale, (count, *rng.integers(17, 70, 2))).astype(dtype)
    if dtype.kind == "f":
        marks = [-9999.0, np.nan, float(np.finfo(np.float32).min), 9999.0]
    else:
        marks = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    nodata = marks[rng.integers(len(marks))] if rng.random() < 0.6 else None
    values[:, :32, :16] = 0 if nodata is None else nodata  # Whole tiles, which a sparse file omits.
    if dtype.itemsize == 1:
        return values, nodata, (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values, nodata, (low * scale, high * scale)


def written_by_rasterio(rng, values, nodata):
    options = {
        "nodata": nodata,
        "compress": rng.choice(["none", "lzw", "deflate", "zstd", "packbits", "lzma"]),
        "bigtiff": rng.choice(["yes", "no"]),
        "sparse_ok": rng.random() < 0.5,
    }
    if options["compress"] in ("lzw", "deflate", "zstd") and rng.random() < 0.5:
        options["predictor"] = 3 if values.dtype.kind == "f" else 2
    if len(values) != 4 and rng.random() < 0.2:  # This driver would call a fourth band alpha.
        return geotiff(values, driver="COG", blocksize=16, **options)
    options |= {"interleave": rng.choice(["pixel", "band"]), "photometric": "minisblack"}
    if "predictor" not in options:
        options["endianness"] = rng.choice(["little", "big"])
    if rng.random() < 0.6:
        options |= {"tiled": True, "blockxsize": 16, "blockysize": 16}
    return geotiff(values, overviews=[2] * (rng.random() < 0.3), **options)


def written_by_tifffile(rng, values, nodata):
    options = {
        "compression": rng.choice([None, "lzw", "zlib", "zstd", "packbits"]),
        "byteorder": rng.choice(["<", ">"]),
        "bigtiff": rng.random() < 0.3,
        "tile": (16, 32) if rng.random() < 0.5 else None,
        "extratags": [] if nodata is None else [(42113, "s", 0, repr(nodata))],
    }
    layouts = [
        ("SYX", {"planarconfig": "separate"}),
        ("YXS", {"planarconfig": "contig"}),
        ("CYX", {"ome": True, "metadata": {"axes": "CYX"}}),
        ("CYX", {"metadata": {"axes": "CYX"}}),
        ("QYX", {}),
    ]
    axes, layout = layouts[rng.integers(len(layouts))] if len(values) > 1 else ("QYX", {})
    stored = np.moveaxis(values, 0, -1) if axes == "YXS" else values
    data = tiff(stored, **GREY, **layout, **options)
    back = tifffile.imread(io.BytesIO(data)).reshape(stored.shape)
    back = np.moveaxis(back, -1, 0) if axes == "YXS" else back
    return data, np.ma.masked_array(back, (back == nodata) | np.isnan(back))


@pytest.mark.parametrize("write", [written_by_rasterio, written_by_tifffile])
def test_random_tiffs_give_what_their_writer_reads_back(write):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        values, nodata, (low, high) = random_raster(rng)
        data, back = write(rng, values, nodata)
        back = back.transpose(1, 2, 0)
        found = read_picture(data, LIMIT, (low, high), channels=len(values))
        steps = (back.astype(float).filled(low) - low) * (256 / (high - low))
        assert np.array_equal(found.pixels, steps.clip(0, 255).astype(np.uint8)), seed
        assert found.remark == "", seed
        if values.itemsize > 1:
            assert np.array_equal(found.deep.colors, back.data, equal_nan=True), seed
            assert np.array_equal(found.deep.unmeasured(), np.ma.getmaskarray(back)), seed


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "webp"},
        {"compress": "webp", "webp_lossless": True, "tiled": True},
        {"compress": "jpeg"},
        {"compress": "jpeg", "photometric": "ycbcr", "tiled": True},
        {"compress": "lerc"},
    ],
    ids=str,
)
def test_the_compressions_of_photographs(options):
    data, back = geotiff(picture(0, 48, 64).transpose(2, 0, 1), **options)
    limit = 2 if options["compress"] == "jpeg" else 0  # JPEG's decoders round differently.
    assert mean_error(decode(data, LIMIT), back.data.transpose(1, 2, 0)) <= limit


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_what_pillow_writes_is_shown_as_pillow_shows_it(mode):
    image = Image.fromarray(picture(0)).convert(mode)
    for compression in ["raw", "tiff_lzw", *(["group3", "group4"] if mode == "1" else [])]:
        if (mode, compression) == ("YCbCr", "raw"):  # Pillow cannot read that file itself.
            continue
        image.save(file := io.BytesIO(), "TIFF", compression=compression)
        assert np.array_equal(decode(file.getvalue(), LIMIT), Image.open(file).convert("RGB"))


@pytest.mark.parametrize("bits", [1, 2, 4, 12])
def test_fewer_bits_than_the_type_has_span_black_to_white(bits):
    values = np.tile([0, 2**bits - 1], (1, 8, 4)).astype(np.uint16 if bits > 8 else np.uint8)
    data, _ = geotiff(values, nbits=bits, photometric="minisblack")
    assert decode(data, LIMIT, None, 1)[0, :2, 0].tolist() == [0, 255]


def test_a_palettes_nodata_is_black():
    palette = {0: (10, 20, 30), 1: (200, 100, 0), 2: (255, 255, 255)}
    data, _ = geotiff(np.uint8([[[0, 1, 2]] * 2]), palette=palette, photometric="palette", nodata=2)
    assert decode(data, LIMIT)[0].tolist() == [[10, 20, 30], [200, 100, 0], [0, 0, 0]]


def test_a_photograph_has_a_gap_only_where_all_three_colours_are_nodata():
    pixels = np.uint8([[[255, 255, 255], [255, 200, 100]]] * 2)
    data, _ = geotiff(pixels.transpose(2, 0, 1), nodata=255)
    assert decode(data, LIMIT)[0].tolist() == [[0, 0, 0], [255, 200, 100]]


def test_an_internal_mask_marks_gaps_and_is_no_further_page():
    pixels, is_valid = picture(0, 32, 32), np.tri(32, dtype=bool)
    data, _ = geotiff(pixels.transpose(2, 0, 1), mask=is_valid, overviews=[2, 4], tiled=True)
    found = read_picture(data, LIMIT)
    assert np.array_equal(found.pixels, pixels * is_valid[..., None]) and found.remark == ""


@pytest.mark.parametrize("text", ["-9999", "0.5", "nan", "none", ""])
def test_a_nodata_value_that_no_pixel_can_have_marks_nothing(text):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    data = tiff(values, photometric="miniswhite", extratags=[(42113, "s", 0, text)])
    assert np.array_equal(decode(data, LIMIT, None, 1)[..., 0], 255 - values)


@pytest.mark.parametrize("kind", [{"ome": True}, {"imagej": True}, {}], ids=str)
@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_stated_channel_axis_is_the_channels_of_the_first_plane(kind, count):
    stack = np.random.default_rng(0).integers(256, size=(2, 4, count, 20, 24), dtype=np.uint8)
    for axes, values in ("CYX", stack[0, 0]), ("TZCYX", stack):
        data = tiff(values, metadata={"axes": axes}, **GREY, **kind)
        found = read_picture(data, LIMIT, channels=count)
        assert np.array_equal(found.pixels, stack[0, 0].transpose(1, 2, 0))
        assert ("slices" in found.remark) == (axes != "CYX")
        if count != 3:
            with pytest.raises(UnusableImage, match=f"--data.channels {count}"):
                decode(data, LIMIT)


def test_an_array_of_many_pictures_is_not_taken_for_its_first():
    with pytest.raises(UnusableImage, match="If it holds many"):
        decode(tiff(np.stack([picture(n) for n in range(5)])), LIMIT)


def test_three_slices_are_no_colours():
    stack = picture(0).transpose(2, 0, 1)
    found = read_picture(tiff(stack, ome=True, metadata={"axes": "ZYX"}, **GREY), LIMIT, None, 1)
    assert np.array_equal(found.pixels[..., 0], stack[0]) and "only the first" in found.remark


def test_channels_that_the_file_states_and_lacks_are_not_filled_with_black():
    plane = picture(0)[..., 0]
    whole = tiff(np.stack([plane] * 3), ome=True, metadata={"axes": "CYX"}, **GREY)
    description = tifffile.TiffFile(io.BytesIO(whole)).ome_metadata
    data = tiff(plane, description=description, metadata=None)
    with pytest.raises(UnusableImage, match="lacks some of the planes"):
        decode(data, LIMIT)
    assert np.array_equal(decode(data, LIMIT, None, 1)[..., 0], plane)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits", "jpeg"])
@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_a_file_that_is_cut_off_is_damaged(compression, tile):
    data = tiff(picture(0, 96, 96), compression=compression, tile=tile, rowsperstrip=32)
    for kept in (8, len(data) // 2, len(data) - 40):
        with pytest.raises(UnusableImage, match="damaged"):
            decode(data[:kept], LIMIT)
