"""A write that finds no room ends a command with a plain error, and loses nothing."""

import os

import pytest

from tests.forked import Forked
from tests.support import cli, flags
from tests.test_outputs import command_of, snapshot, writers

# The kernel then fails each write past this size, as it does on a full disk.
CRAMPED = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))"
WRITERS = {
    f"{command_of(each)} {each.file}": number
    for number, each in enumerate(writers("", "", "", ""))
    if command_of(each) not in ("bench", "profile", "ablate")
}


def assert_plain_error(words, room, **variables):
    process = Forked(words, CRAMPED.format(room), **variables)
    assert process.status() in (1, 2) and "Traceback" not in process.output, process.output
    error = process.output.partition("mocofast: error:")[2]
    assert "File too large" in error, process.output
    return error


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_each_command(name, trained, images, val_images, tmp_path):
    words = writers(trained, trained, val_images, images)[WRITERS[name]].to(tmp_path)
    assert_plain_error(words, 1024 if name.startswith("demo") else 16384)
    if words[0] == "ablate":  # A race keeps its runs, and goes on with them once there is room.
        cli(*words)
        assert "fast-cpu" in (tmp_path / "report.html").read_text()
    elif words[0] not in ("pretrain", "demo"):
        assert snapshot(tmp_path) == {}


@pytest.mark.usefixtures("real_resnet")
def test_the_earlier_export_stays_and_the_error_names_it(trained, tmp_path):
    words = "export", trained, "--format=moco", "--out", tmp_path / "w.pth"
    cli(*words)
    before = snapshot(tmp_path)
    assert f"Cannot write {tmp_path / 'w.pth'}" in assert_plain_error(words, 1 << 20)
    assert snapshot(tmp_path) == before and os.listdir(tmp_path) == ["w.pth"]


def test_a_full_cache(val_images, tmp_path):
    words = "data", "preview", *flags(val_images, tmp_path / "s.png")
    assert "XDG_CACHE_HOME" in assert_plain_error(words, 512, XDG_CACHE_HOME=str(tmp_path))
