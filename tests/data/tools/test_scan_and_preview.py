import os
from itertools import combinations

import numpy as np
import torch
from PIL import Image

from mocofast.cli import main
from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sampling.views import ViewGroup
from mocofast.data.tools.preview import preview_sheet
from tests.data.backends.test_files import write_dirty_folder
from tests.support import cli


def test_scan_lists_formats_sizes_and_unusable_files(tmp_path):
    reasons = write_dirty_folder(tmp_path)
    Image.new("L", (70, 50)).save(tmp_path / "large.png")
    found = cli("data", "scan", tmp_path)
    assert found["usable"] == 13 and found["formats"] == {"JPEG RGB": 12, "PNG L": 1}
    assert found["sizes"] == {"smallest": "32 x 32", "commonest": "32 x 32", "largest": "70 x 50"}
    assert {each["path"] for each in found["unusable"]} == {str(tmp_path / n) for n in reasons}


def test_preview_shows_an_image_beside_its_views(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (50, 50), (200, 0, 0)).save(tmp_path / "in/red.png")
    grey_only = "--augment.grey_p=1", "--augment.jitter_p=0", "--data.image_size=32"
    cli("data", "preview", "--data.path", tmp_path / "in", *grey_only, "--out", tmp_path / "p.png")
    row = np.asarray(Image.open(tmp_path / "p.png"))[80]
    assert row[[80, 210, 340]].tolist() == [[200, 0, 0], [60, 60, 60], [60, 60, 60]]


def test_preview_shows_every_view_of_every_group(images):
    groups = ViewGroup(count=1, size=32), ViewGroup(name="small", count=3, size=16)
    loader = Loader(open_index(images), choose_loader(DataConfig(), torch.device("cpu")))
    plan = Sampler(count=100, batch_size=2, groups=groups).plan(0)
    sheet = np.asarray(preview_sheet(loader, plan).sheet)
    views = [view for group in loader.load(plan).groups.values() for view in group[0]]
    for place, view in enumerate(views, start=1):
        left, zoom = 20 + 132 * place, 128 // len(view)
        assert np.array_equal(sheet[20:148:zoom, left : left + 128 : zoom], view)


def test_preview_names_the_file_that_each_row_shows(tmp_path):
    shades = {f"{shade}.png": shade for shade in (50, 100, 150)}
    (tmp_path / "in").mkdir()
    for name, shade in shades.items():
        Image.new("L", (9, 9), shade).save(tmp_path / "in" / name)
    (tmp_path / "in/empty.png").touch()
    options = "--data.path", tmp_path / "in", "--data.image_size=32", "--out", tmp_path / "p.png"
    files = cli("data", "preview", *options)["files"]
    sheet = np.asarray(Image.open(tmp_path / "p.png").convert("L"))
    corners = [(20, 20), (20, 432), (20, 844), (168, 20)]
    assert [sheet[at] for at in corners] == [shades[os.path.basename(file)] for file in files]
    captions = [sheet[top + 128 : top + 148, left + 12 : left + 200] for top, left in corners]
    for (first, one), (second, other) in combinations(zip(files, captions, strict=True), 2):
        assert np.array_equal(one, other) == (first == second)


def test_scan_gives_a_shared_reason_once_and_every_file_in_its_json(tmp_path, capsys):
    for number in range(20):
        np.save(tmp_path / f"{number}.npy", np.zeros((20, 24, 6 if number else 7), np.uint8))
    assert main(["data", "scan", str(tmp_path), "--workers=0"]) == 0
    text = capsys.readouterr().out
    assert text.count("--data.channels 6") == text.count("--data.channels 7") == 1
    assert "19 files" in text and "16 more" in text and text.count(".npy") == 4
    assert len(cli("data", "scan", tmp_path, "--workers=0")["unusable"]) == 20
