"""An error gives advice only where following it is right. Otherwise it points to a `Dataset`."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from mocofast import UsageError
from tests.data.test_survey import check
from tests.data.writing import photo, refusal, write_files
from tests.support import picture


def error_of(path, **keys):
    with pytest.raises(UsageError) as caught:
        check(path, **keys)
    return str(caught.value)


def write_bands(folder, name, bands):
    for scene, band in np.ndindex(8, len(bands)):
        path = folder / name.format(scene=scene, band=bands[band])
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, picture(scene)[..., band % 3].astype(np.uint16) * 10)
    return folder


@pytest.mark.parametrize(
    ("name", "bands"),
    [
        ("LC08_{scene}_SR_{band}.TIF", ["B2", "B3", "B4", "B5", "B10"]),
        ("{scene}/{band}.tif", ["B02", "B03", "B04", "B8A"]),
        ("S1_{scene}_{band}.tif", ["VV", "VH"]),
    ],
    ids=["Landsat", "Sentinel-2", "Sentinel-1"],
)
def test_one_file_for_each_band_is_never_advised_to_train_as_images(tmp_path, name, bands):
    write_bands(tmp_path, name, bands)
    for channels in (3, len(bands)):
        error = error_of(tmp_path, channels=channels)
        assert "Dataset" in error and "--data." not in error
    check(f"{tmp_path}/{name.format(scene='*', band=bands[0])}", value_range=(0, 2550))
    check(tmp_path, channels=1, value_range=(0, 2550))


def test_photographs_that_are_only_named_like_bands_are_images(tmp_path, caplog):
    check(write_files(tmp_path, {f"{n // 4}_B{n % 4}.jpg": photo(n) for n in range(16)}))
    assert caplog.messages == []


def write_arrays(folder, *shapes):
    for number, shape in enumerate(shapes):
        values = np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)
        np.save(folder / f"{number}.npy", values)
    return folder


def test_a_count_of_channels_is_advised_only_if_it_suits_the_files(tmp_path):
    write_arrays(tmp_path, *[(20, 24, 6)] * 16)
    assert "--data.channels 6" in error_of(tmp_path) + error_of(tmp_path, channels=4)
    check(tmp_path, channels=6)
    write_arrays(tmp_path, *[(20, 24, 13)] * 6)
    assert "--data.channels" not in (error := error_of(tmp_path)) and "another number" in error


@pytest.mark.parametrize(
    "shapes",
    [
        [(64, 28, 28), (64, 1)],
        [(64, 28, 28, 3), (64, 14)],
        [(500, 16, 20), (500,)],
        [(300, 310, 320)],
    ],
    ids=str,
)
def test_arrays_of_many_images_point_to_a_dataset(tmp_path, shapes):
    error = error_of(write_arrays(tmp_path, *shapes))
    assert "Dataset" in error and "--data.channels" not in error


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_neither_packed_nor_advised_to_be(tmp_path, capsys, save):
    file, out = tmp_path / "chest.npz", tmp_path / "out"
    save(file, x=np.zeros((64, 28, 28), np.uint8), y=np.zeros((64, 14), np.uint8))
    for words in (["scan", file], ["pack", file, "--out", out]):
        error = refusal(capsys, "data", *words)
        assert "(x, y)" in error and "Dataset" in error and "data pack" not in error
    assert not out.exists()


@pytest.mark.parametrize("mask", ["masks/{}.png", "images/{}_mask.png"])
def test_masks_among_the_images_are_refused_and_the_images_alone_are_not(tmp_path, mask):
    write_files(tmp_path, {f"images/{n}.jpg": photo(n) for n in range(8)})
    (tmp_path / "masks").mkdir()
    for number in range(8):
        Image.fromarray(picture(number)[..., 0] // 64 * 80).save(tmp_path / mask.format(number))
    assert "8 of 16 sampled images are masks" in error_of(tmp_path)
    check(f"{tmp_path}/images/*.jpg")
