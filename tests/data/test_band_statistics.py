"""Ranges and statistics leave gaps out, and a range that would flatten the images is refused."""

import json
import re

import numpy as np
import pytest
import tifffile

from mocofast.base.errors import UsageError
from mocofast.data.band_statistics import mean_and_std, with_measured_range
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.survey import check_dataset
from tests.data.writing import refusal
from tests.support import cli, flags


def write_tiles(folder, make, nodata=None, count=12):
    """`make` gets a generator and the file's number, and returns `[bands, H, W]`."""
    folder.mkdir(exist_ok=True)
    rng, tags = np.random.default_rng(0), [] if nodata is None else [(42113, "s", 0, str(nodata))]
    for number in range(count):
        values = make(rng, number)
        layout = {"planarconfig": "separate"} if len(values) > 1 else {}
        path = folder / f"{number}.tif"
        tifffile.imwrite(path, values, photometric="minisblack", extratags=tags, **layout)
    return open_index(folder)


def uniform(low, high, dtype, bands, gap=None, rows=10):
    def make(rng, number):
        values = rng.uniform(low, high, (bands, 32, 32)).astype(dtype)
        if gap is not None:
            values[:, :rows] = gap
        return values

    return make


def advised_range(message):
    return json.loads(re.search(r"--data.value_range '(.*?)'", str(message))[1])


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(
    ("dtype", "span", "nodata"),
    [
        ("float32", (-1, 1), -9999),
        ("int16", (100, 900), -32768),
        ("uint16", (100, 900), 65535),
        ("uint8", (0, 255), 255),
    ],
)
def test_nodata_is_in_no_range_and_no_statistic(tmp_path, dtype, span, nodata, channels):
    index = write_tiles(tmp_path, uniform(*span, dtype, channels, nodata), nodata)
    config = with_measured_range(index, DataConfig(channels=channels))
    if dtype != "uint8":
        assert np.abs(np.subtract(config.value_range, span)).max() < 0.01 * np.ptp(span)
    mean, std = mean_and_std(index, config)
    assert mean == pytest.approx([0.5] * channels, abs=0.015)
    assert std == pytest.approx([12**-0.5] * channels, abs=0.01)


@pytest.mark.parametrize("is_stated", [True, False])
def test_the_range_that_is_advised_for_rgb_leaves_gaps_out(tmp_path, is_stated):
    make = uniform(0, 3000, "int32", 3, gap=-999_999)
    index = write_tiles(tmp_path, make, -999_999 if is_stated else None)
    with pytest.raises(UsageError, match="nearly flat") as caught:
        check_dataset(index, DataConfig())
    assert advised_range(caught.value) == pytest.approx([0, 3000], abs=10)
    check_dataset(index, DataConfig(value_range=tuple(advised_range(caught.value))))


@pytest.mark.parametrize("rows", [1, 24])
def test_gaps_that_the_files_do_not_state_are_refused_with_a_range_that_works(
    tmp_path, capsys, rows
):
    write_tiles(data := tmp_path / "in", uniform(-1, 1, "float32", 2, -9999, rows), count=16)
    words = "pretrain", *flags(data, tmp_path / "run", {"train.stop_at_step": 0})
    error = refusal(capsys, *words, "--data.channels=2")
    assert np.abs(np.subtract(advised_range(error), [-1, 1])).max() < 0.02
    cli(*words, "--data.channels=2", f"--data.value_range={advised_range(error)}")

    (note,) = cli("data", "scan", data, "--channels=2", "--workers=0")["notes"]
    assert note in error
    sheet = "--out", tmp_path / "p.png", "--data.image_size=32"
    cli("data", "preview", "--data.path", data, "--data.channels=2", *sheet)
    assert note in capsys.readouterr().err


def test_floats_on_two_scales_are_refused(tmp_path):
    index = write_tiles(tmp_path, lambda rng, n: rng.random((2, 32, 32)) * (1 if n % 4 else 10_000))
    with pytest.raises(UsageError, match="different scales"):
        with_measured_range(index, DataConfig(channels=2))


@pytest.mark.parametrize(
    "make",
    [
        lambda rng, n: np.where(rng.random((2, 32, 32)) < 0.05, rng.random((2, 32, 32)), 0),
        lambda rng, n: rng.integers(2, size=(2, 32, 32), dtype=np.uint16) * 1000,
        lambda rng, n: rng.gamma(2, 300, (2, 32, 32)).astype(np.uint16),
        lambda rng, n: np.full((2, 32, 32), np.nan),
        lambda rng, n: rng.uniform(0, 9000, (2, 32, 32)).astype("f4" if n % 2 else "u2"),
    ],
    ids=["sparse", "binary", "skewed", "only gaps", "two types on one scale"],
)
def test_sound_bands_are_not_refused(tmp_path, make):
    index = write_tiles(tmp_path, make)
    config = with_measured_range(index, DataConfig(channels=2))
    assert np.isfinite(mean_and_std(index, config)).all()


def two_scales(bands, white, float_every):
    def make(rng, number):
        values = rng.random((bands, 32, 32), np.float32)
        return (values * white).astype(np.uint16) if number % float_every else values

    return make


@pytest.mark.parametrize(
    ("bands", "float_every", "options"),
    [
        (1, 2, ["--data.channels=1"]),
        (5, 12, ["--data.channels=5"]),
        (5, 3, ["--data.channels=5", "--data.value_range=[0,10000]"]),
        (3, 3, []),
        (3, 3, ["--data.value_range=[0,10000]"]),
    ],
    ids=str,
)
def test_floats_beside_integers_are_refused_with_a_file_of_each(
    tmp_path, capsys, bands, float_every, options
):
    write_tiles(data := tmp_path / "in", two_scales(bands, 10_000, float_every))
    errors = [refusal(capsys, "pretrain", *flags(data, tmp_path / "run"), *options)]
    if bands == 3:
        words = "data", "pack", data, "--out", tmp_path / "out", "--jpeg", "--workers=0"
        errors.append(refusal(capsys, *words, *options))
    for error in errors:
        named = re.search(r"floats, such as \S*/(\d+).tif.*integers, such as \S*/(\d+).tif", error)
        assert [int(number) % float_every == 0 for number in named.groups()] == [True, False]
        assert "--data.value_range" not in error


def test_floats_and_integers_that_each_span_their_type_need_no_range(tmp_path, caplog):
    check_dataset(write_tiles(tmp_path, two_scales(3, 65_535, 2)), DataConfig())
    assert caplog.messages == []


def test_only_the_channel_that_a_run_sees_is_measured(tmp_path):
    channels = np.stack([np.full((16, 16), level, np.uint8) for level in (51, 200, 250)])
    for number in range(4):
        tifffile.imwrite(
            tmp_path / f"{number}.ome.tif",
            channels,
            metadata={"axes": "CYX"},
            photometric="minisblack",
        )
    config = DataConfig(channels=1, tiff_channels="first")
    assert mean_and_std(open_index(tmp_path), config)[0] == (0.2,)
