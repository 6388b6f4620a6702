import numpy as np
from PIL import Image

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
