"""Input past a stated limit is refused, in a process that may take only 300 MB more."""

import shutil

import pytest

from tests.forked import Forked
from tests.support import flags

CAPPED = (
    "import resource; from pathlib import Path\n"
    "used = int(Path('/proc/self/status').read_text().split('VmData:')[1].split()[0]) * 1024\n"
    "resource.setrlimit(resource.RLIMIT_DATA, (used + (300 << 20),) * 2)"
)


def outcome(*words):
    process = Forked(words, CAPPED)
    status = process.status()
    assert "Traceback" not in process.output, process.output
    return status, process.output


def two_gigabytes(path):
    with path.open("wb") as file:
        file.write(b"junk\n")
        file.truncate(2 << 30)
    return path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"moco.queue_size": 2**24, "moco.dim": 512}, "A queue of 16,777,216 x 512"),
        ({"data.workers": 10_000}, "between 0 and 512"),
    ],
)
def test_sizes(images, tmp_path, changes, cause):
    prelude = f"{CAPPED}\nos.sysconf = lambda name: 65536 if 'PAGE' in name else 2"  # 4 GB of RAM
    process = Forked(["pretrain", *flags(images, tmp_path, changes)], prelude)
    assert process.status() == 2 and cause in process.output, process.output


def test_the_workers_of_a_scan(images):
    status, output = outcome("data", "scan", images, "--workers=10000")
    assert status == 2 and "512" in output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 5000 + "]" * 5000, "levels"),
        ("a: &a [1]\nb: [" + "*a, " * 20 + "]", "aliases"),
        ("train: {seed: 1}\nmoco: {dim: 8}\ntrain: {epochs: 2}", "line 3 gives `train` a second"),
        ("train.seed: 1\ntrain: {seed: 2}", "`train.seed` a second"),
        (None, "longer than"),
    ],
    ids=["nested", "aliases", "two blocks", "two spellings", "2 GB"],
)
def test_config_files(tmp_path, text, cause):
    file = tmp_path / "c.yaml"
    file.write_text(text) if text else two_gigabytes(file)
    status, output = outcome("pretrain", "--config", file)
    assert status == 2 and cause in output


def test_a_huge_list_and_a_huge_image(val_images, tmp_path):
    status, output = outcome("data", "scan", two_gigabytes(tmp_path / "list.txt"))
    assert status == 2 and "list.txt" in output
    data = shutil.copytree(val_images, tmp_path / "data")
    two_gigabytes(data / "huge.jpg")
    status, output = outcome("data", "scan", data, "--workers=0")
    assert status == 0 and "huge.jpg: larger than 1.5 GB" in output
