"""Multi-band files as their real writers make them."""

import io
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from mocofast.base.errors import UsageError
from mocofast.data.band_statistics import mean_and_std, with_measured_range
from mocofast.data.config import DataConfig
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.cache import open_index
from tests.support import cli, decode, picture

LIMIT = 10**6


def bands(count, dtype=np.uint16, seed=0):
    """`[20, 24, count]`, and the 8-bit levels that its type's range gives."""
    levels = np.random.default_rng(seed).integers(0, 256, (20, 24, count), np.uint8)
    scale = {np.uint8: 1, np.uint16: 256, np.float32: 1 / 256}[dtype]
    return (levels.astype(np.float64) * scale).astype(dtype), levels


def by_rasterio(path, values, **options):
    rasterio = pytest.importorskip("rasterio")
    height, width, count = values.shape
    shape = {"height": height, "width": width, "count": count, "dtype": values.dtype.name}
    transform = rasterio.Affine(10, 0, 500, 0, -10, 900)
    options = {"driver": "GTiff", "crs": "EPSG:32633", "transform": transform} | options
    with rasterio.open(path, "w", **shape, **options) as file:
        file.write(values.transpose(2, 0, 1))
        if options.get("tiled"):
            file.build_overviews([2])


def by_numpy(path, values):
    with path.open("wb") as file:
        np.save(file, values)


def first(values):
    return values.transpose(2, 0, 1)


GREY = {"photometric": "minisblack"}
WRITERS = {
    "tifffile, as it comes": lambda p, v: tifffile.imwrite(p, v),
    "tifffile, a page a band": lambda p, v: tifffile.imwrite(p, first(v), **GREY),
    "tifffile, interleaved": lambda p, v: tifffile.imwrite(p, v, planarconfig="contig", **GREY),
    "tifffile, planes": lambda p, v: tifffile.imwrite(p, first(v), planarconfig="separate", **GREY),
    "ImageJ": lambda p, v: tifffile.imwrite(p, first(v), imagej=True, metadata={"axes": "CYX"}),
    "OME": lambda p, v: tifffile.imwrite(p, first(v), ome=True, metadata={"axes": "CYX"}, **GREY),
    "rasterio, by pixel": lambda p, v: by_rasterio(p, v, interleave="pixel", compress="lzw"),
    "rasterio, by band": lambda p, v: by_rasterio(p, v, interleave="band", compress="deflate"),
    "rasterio, tiles and overviews": lambda p, v: by_rasterio(p, v, tiled=True),
    "rasterio, cloud-optimised": lambda p, v: by_rasterio(p, v, driver="COG"),
    "NumPy, bands last": by_numpy,
    "NumPy, bands first": lambda p, v: by_numpy(p, first(v)),
    "NumPy, big-endian": lambda p, v: by_numpy(p, v.astype(v.dtype.newbyteorder(">"))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("writer", WRITERS)
def test_every_layout_gives_the_same_bands(tmp_path, writer):
    for count, dtype in (2, np.uint16), (4, np.uint8), (13, np.uint16), (16, np.float32):
        values, levels = bands(count, dtype)
        WRITERS[writer](file := tmp_path / f"{count}.tif", values)
        assert np.array_equal(decode(file.read_bytes(), LIMIT, None, count), levels), count


def as_npy(values, **options):
    np.save(file := io.BytesIO(), values, **options)
    return file.getvalue()


def test_each_band_has_its_own_range():
    values = np.full((4, 4, 2), (500, 30_000), np.int16)
    assert decode(as_npy(values), LIMIT, ((0, 1000), (0, 120_000)), 2)[0, 0].tolist() == [128, 64]
    windows = (0, 1000), (400, 800), (0, 100)
    assert decode(as_npy(values[..., 0]), LIMIT, windows)[0, 0].tolist() == [128, 64, 255]


def test_arrays_and_pictures_become_rgb_or_grey_alike():
    rgb, png = picture(0), io.BytesIO()
    Image.fromarray(rgb).save(png, "PNG")
    grey = np.asarray(Image.fromarray(rgb).convert("L"))[..., None]
    for data in (png.getvalue(), as_npy(rgb), as_npy(first(rgb))):
        assert np.array_equal(decode(data, LIMIT), rgb)
        assert np.array_equal(decode(data, LIMIT, None, 1), grey)


def test_a_pngs_alpha_may_be_a_fourth_band():
    _, levels = bands(4)
    Image.fromarray(levels).save(png := io.BytesIO(), "PNG")
    assert np.array_equal(decode(png.getvalue(), LIMIT, None, 4), levels)


@pytest.mark.parametrize(
    ("values", "channels", "reason"),
    [
        (np.zeros((20, 24, 13)), 3, "--data.channels 13"),
        (np.zeros((20, 24)), 13, "1 band,"),
        (np.zeros((13, 20, 13)), 13, "first and last axis"),
        (np.zeros((2, 5, 20, 24)), 5, "no picture"),
        (np.zeros(512), 3, "no picture"),
        (np.zeros((4, 4), complex), 1, "no brightness"),
        (np.array([[print]]), 1, "no brightness"),
        (np.zeros((1001, 1000, 2), np.uint8), 2, "max_pixels"),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_an_array_that_is_no_such_picture_says_why(values, channels, reason):
    with pytest.raises(UnusableImage, match=reason):
        decode(as_npy(values), LIMIT, None, channels)


@pytest.mark.parametrize("ranges", [((0, 1), (0, 2)), ((0, 1), (0, 1), (3, 2)), (0, float("inf"))])
def test_ranges_must_fit_the_channels(ranges):
    with pytest.raises(UsageError, match=r"data\.value_range"):
        DataConfig(value_range=ranges)


def test_each_bands_range_and_normalisation_are_measured_past_gaps_and_hot_pixels(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        values = rng.uniform((0, -30, 1000, 7), (1, -10, 9000, 7), (40, 40, 4)).astype(np.float32)
        values[0, :3] = np.array([np.nan, np.finfo(np.float32).min, 1e6])[:, None]
        np.save(tmp_path / f"{number}.npy", values)
    index = open_index(tmp_path)
    config = with_measured_range(index, DataConfig(channels=4))
    spans = np.array(config.value_range[:3])
    assert spans == pytest.approx(np.array([(0, 1), (-30, -10), (1000, 9000)]), 0.02, 0.01)
    mean, std = mean_and_std(index, config)
    assert mean[:3] == pytest.approx([0.5] * 3, abs=0.01) and min(std) > 0
    assert std[:3] == pytest.approx([12**-0.5] * 3, abs=0.01)
    assert np.array_equal(
        cli("data", "scan", tmp_path, "--channels=4")["value_range"], config.value_range
    )


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "tar"])
@pytest.mark.parametrize(("pictures", "taken"), [(0, ".npy"), (1, ".npy"), (6, ".png")])
def test_arrays_are_images_only_where_there_are_hardly_any_pictures(
    tmp_path, packed, pictures, taken
):
    (folder := tmp_path / "in").mkdir()
    for number in range(12):
        np.save(folder / f"{number}.npy", picture(number))
    for number in range(pictures):
        Image.fromarray(picture(number)).save(folder / f"{number}.png")
    index = open_index(shutil.make_archive(folder, "tar", folder) if packed else folder)
    suffixes = [index.name(sample)[-4:] for sample in range(len(index))]
    assert suffixes.count(taken) == max(pictures, 12 * (taken == ".npy")) >= len(suffixes) - 1


def test_bands_are_packed_as_they_are(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number in range(3):
        np.save(folder / f"{number}.npy", bands(13, seed=number)[0])
    assert cli("data", "pack", folder, "--out", tmp_path / "out", "--channels=13")["unusable"] == []
    for index in (open_index(tmp_path / "out"), open_index(next(tmp_path.glob("out/*.tar")))):
        assert index.read(2) == (folder / "2.npy").read_bytes()
