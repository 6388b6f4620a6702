"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shlex
import shutil
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support import CHECKOUT, cli, newest, picture, rows

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BRIEFLY = "--train.stop_at_step=1", "--data.workers=0", "--data.image_size=32"


def examples(page, heading):
    section = (CHECKOUT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)


def run(heading, replaced=("", "")):
    """Its Python also serves as `models.py`. Commands that train stop after a step."""
    for language, code in examples("own.md", heading):
        if language == "python":
            exec(code, {})
            with open("models.py", "w") as file:
                file.write(code.partition("\nkeys =")[0])
            continue
        for _, *words in map(shlex.split, code.replace(*replaced).splitlines()):
            cli(*words, *(BRIEFLY if words[0] == "pretrain" else ()))


@pytest.fixture
def folder(images, tmp_path, monkeypatch):
    shutil.copytree(images, tmp_path / "images")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("models", None)


def test_a_backbone(folder):
    run("A backbone")
    assert (folder / "runs/tiny/finished").exists() and (folder / "tiny.pt").exists()


def test_a_first_method(folder):
    ((_, code),) = examples("methods.md", "A first method")
    exec(code, {"__name__": "__main__"})
    assert rows(folder / "runs/crops")[-1]["loss/small"] > 0


def test_a_dataset(folder, capsys):
    run("A dataset")
    assert 0 <= float(capsys.readouterr().out) <= 100


def test_an_augmentation(folder):
    run("An augmentation")
    assert newest(folder / "runs/distorted")["config"]["augment"]["transform"] == "python:Compose"
    assert (folder / "distorted.png").exists() and (folder / "distorted.pt").exists()


def test_bands(folder):
    (folder / "tiles").mkdir()
    for number, tile in enumerate(np.random.default_rng(0).integers(4000, size=(16, 40, 40, 13))):
        tifffile.imwrite(folder / f"tiles/{number}.tif", tile.astype(np.uint16))
    run("Bands")
    assert len(newest(folder / "runs/tiles")["config"]["data"]["value_range"]) == 13


def test_dicom_and_heic(folder):
    pytest.importorskip("pillow_heif").register_heif_opener()
    scan = pytest.importorskip("pydicom.data").get_testdata_file("CT_small.dcm", download=False)
    for name in ("scans", "phone"):
        (folder / name).mkdir()
    shutil.copy(scan, folder / "scans")
    Image.fromarray(np.asarray(picture(0))).save(folder / "phone/a.heic")
    run("DICOM and HEIC")
    assert cli("data", "scan", "phone-shards")["usable"] == 1 and (folder / "scans.png").exists()


def test_groups(folder):
    files = sorted(path for path in folder.glob("images/**/*") if path.is_file())
    lines = (f"{file},{number // 3}" for number, file in enumerate(files))
    (folder / "visits.csv").write_text("\n".join(["path,patient", *lines]))
    run("Positives from a group")
    assert newest(folder / "runs/visits")["step"] == 1


def test_transformers(folder):
    from tests.engine.weights.test_transformers import saved_classifier

    local = saved_classifier("dinov2", folder / "as-on-the-hub")
    run("Models from transformers", replaced=("hf-hub:facebook/dinov2-small", str(local)))
    assert (folder / "dino/preprocessor_config.json").exists()


def test_a_plot_of_ones_own_kernel_takes_under_15_lines(folder, monkeypatch):
    monkeypatch.setattr("mocofast.kernels.info_nce.triton_by_default", lambda *_: False)
    ((_, code),) = examples("performance.md", "Your own kernel")
    exec(code, {})
    assert len(code.splitlines()) < 15 and Image.open("mine.png").format == "PNG"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_finds_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{name}#{anchor}"
