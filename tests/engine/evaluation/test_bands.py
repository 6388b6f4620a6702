"""Frozen RGB weights on images that are not RGB."""

import re

import numpy as np
import pytest
import tifffile

import mocofast
from tests.data.writing import refusal
from tests.support import cli, picture, tiny


@pytest.mark.parametrize(("bands", "save"), [(6, "tif"), (5, "npy")])
def test_following_the_advice_gives_the_features_that_a_run_would_start_from(
    untrained, tmp_path, capsys, bands, save
):
    for number in range(16):
        values = np.dstack([picture(number, 32, 32), picture(50 + number, 32, 32)])[..., :bands]
        values = (values * np.arange(3, 3 + bands)).astype(np.uint16)
        (folder := tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        if save == "npy":
            np.save(folder / f"{number}.npy", values)
        else:
            layout = {"photometric": "minisblack", "planarconfig": "contig"}
            tifffile.imwrite(folder / f"{number}.tif", values, **layout)
    data, start = tmp_path / "data", tmp_path / "start"
    sets = "--train", data, "--val", data, "--workers=0"
    advice = re.search(r"--\S*channels \d+", refusal(capsys, "eval", "knn", untrained, *sets))[0]
    keys = {"model.init": untrained, "data.channels": bands, "train.stop_at_step": 0}
    mocofast.pretrain(tiny(data, start, keys))
    assert cli("eval", "knn", untrained, *sets, *advice.split()) == cli("eval", "knn", start, *sets)

    cli("embed", untrained, "--data", data, "--out", tmp_path / "a.npz", f"--channels={bands}")
    cli("embed", start, "--data", data, "--out", tmp_path / "b.npz")
    assert np.array_equal(*(np.load(tmp_path / name)["features"] for name in ("a.npz", "b.npz")))
    assert "Only RGB weights adapt" in refusal(capsys, "eval", "knn", start, *sets, "--channels=3")


def test_a_run_that_saw_a_tiffs_first_channel_is_evaluated_on_that(images, tmp_path):
    keys = {"data.tiff_channels": "first", "train.stop_at_step": 1}
    mocofast.pretrain(tiny(images, tmp_path / "run", keys))
    cli("export", tmp_path / "run", "--format=state_dict", "--out", tmp_path / "w.pt")
    channels = np.random.default_rng(0).integers(256, size=(3, 40, 40), dtype=np.uint8)
    (tmp_path / "new").mkdir()
    options = {"metadata": {"axes": "CYX"}, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "new/all.ome.tif", channels, **options)
    tifffile.imwrite(tmp_path / "new/first.tif", channels[0])
    for weights in "run", "w.pt":
        cli("embed", tmp_path / weights, "--data", tmp_path / "new", "--out", tmp_path / "f.npz")
        np.testing.assert_allclose(*np.load(tmp_path / "f.npz")["features"], atol=1e-6)
