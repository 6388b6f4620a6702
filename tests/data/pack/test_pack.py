import errno
import io
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from mocofast.cli import main
from mocofast.data.images.errors import UnreadableFile
from mocofast.data.index.cache import open_index
from mocofast.data.pack.convert import Converter
from mocofast.data.readers.kinds import PACKED_INDEX
from tests.data.readers.test_archives import zip_of
from tests.data.writing import (
    assert_same_pack,
    by_class,
    contents,
    listed,
    pack,
    photo,
    ramp,
    refusal,
    tar_of,
    write,
    write_files,
    write_ramps,
)
from tests.support import cli, decode, finish, mean_error, picture, start_warm, wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")


def test_pack_keeps_bytes_order_and_labels_in_ordinary_tars(images, tmp_path):
    assert cli("data", "pack", images, "--out", tmp_path / "p", "--shard_size=30")["shards"] == 4
    moved = (tmp_path / "p").rename(tmp_path / "moved")
    source, packed = open_index(images), open_index(moved)
    contents = [source.read(i) for i in range(100)]
    assert listed(moved) == listed(images)
    assert [packed.read(i) for i in range(100)] == contents

    (moved / PACKED_INDEX).unlink()
    plain = open_index(moved)
    assert [plain.read(i) for i in range(100)] == contents
    assert np.array_equal(plain.labels[:], source.labels[:])


def test_pack_shrinks_only_large_images_and_keeps_bad_ones_in_place(tmp_path):
    write(tmp_path / "in", "b.jpg")
    Image.fromarray(picture(0, 100, 200)).save(tmp_path / "in/a.png")
    Image.fromarray(picture(0, 30, 40)).save(tmp_path / "in/c.png")
    cli("data", "pack", tmp_path / "in", "--out", tmp_path / "out", "--max_side=50")
    packed = open_index(tmp_path / "out")
    assert Image.open(io.BytesIO(packed.read(0))).size == (50, 25)
    assert [packed.read(1), packed.read(2)] == [b"b.jpg", (tmp_path / "in/c.png").read_bytes()]


def test_pack_overwrites_nothing(images, tmp_path):
    write(tmp_path, "mine.txt")
    assert main(["data", "pack", str(images), "--out", str(tmp_path)]) == 2
    assert os.listdir(tmp_path) == ["mine.txt"]
    write(tmp_path, "out.partial/mine.txt")
    assert main(["data", "pack", str(images), "--out", str(tmp_path / "out")]) == 2
    assert os.listdir(tmp_path / "out.partial") == ["mine.txt"]


def as_folder_or_stream(tmp_path, files, streamed):
    if streamed:
        return write_files(tmp_path, {"in.tgz": tar_of(files, "w:gz")}) / "in.tgz"
    return write_files(tmp_path / "in", files)


each_route = pytest.mark.parametrize("streamed", [False, True], ids=["folder", "stream"])


@each_route
def test_unusable_files_are_named_and_past_the_limit_pack_fails(tmp_path, capsys, streamed):
    bad = {
        f"cat/bad{n}.jpg": (b"", b"<html>", by_class(1)["cat/00.jpg"][:700])[n % 3]
        for n in range(12)
    }
    source, out = as_folder_or_stream(tmp_path, by_class() | bad, streamed), tmp_path / "out"
    errors = refusal(capsys, "data", "pack", source, "--out", out, "--workers=0", "--shard_size=9")
    assert f"{source}/cat/bad0.jpg: an empty file" in errors and "--max_unusable" in errors
    assert not out.exists() and "unfinished" in refusal(capsys, "data", "scan", f"{out}.partial")

    packed = pack(source, out, "--max_unusable=0.3", "--shard_size=9")
    assert {each["path"] for each in packed["unusable"]} == {f"{source}/{name}" for name in bad}
    assert packed["images"] == 44 and len(cli("data", "scan", out)["unusable"]) == 12
    assert sorted(os.listdir(tmp_path)) == [source.name, "out"]


def test_a_few_files_that_are_all_empty_are_no_success(tmp_path, capsys):
    source = write_files(tmp_path / "in", {"a.jpg": b"", "b.jpg": b""})
    assert "2 of 2 sampled files" in refusal(
        capsys, "data", "pack", source, "--out", tmp_path / "out"
    )


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_source_that_goes_away_is_waited_for(tmp_path, monkeypatch, capsys, comes_back):
    source, away = write_files(tmp_path / "in", by_class()), tmp_path / "away"
    pack(source, tmp_path / "calm", "--shard_size=8")
    convert, calls, waits = Converter.convert, [], []

    def convert_then_leave(self, data):
        calls.append(data)
        if len(calls) == 11:
            source.rename(away)
        return convert(self, data)

    def wait(seconds, sleep=time.sleep):
        waits.append(sleep(0.01))
        if comes_back and len(waits) == 3:
            away.rename(source)

    monkeypatch.setattr(Converter, "convert", convert_then_leave)
    monkeypatch.setattr(time, "sleep", wait)
    if not comes_back:
        words = "data", "pack", source, "--out", tmp_path / "out", "--shard_size=8", "--workers=0"
        assert "can be read (cannot read: No such file" in refusal(capsys, *words)
        away.rename(source)
    assert pack(source, tmp_path / "out", "--shard_size=8")["unusable"] == []
    assert_same_pack(tmp_path / "out", tmp_path / "calm")
    assert len(calls) == 32  # No shard is written twice.


def test_reads_that_fail_now_and_then_are_repeated(tmp_path, monkeypatch):
    source = write_files(tmp_path / "in", by_class())
    pack(source, tmp_path / "calm")
    opened = []

    def flaky(file, *args, real=os.open, **options):
        if str(file).endswith(".jpg"):
            opened.append(file)
            # By file, since threads read in any order.
            if int(str(file)[-5]) % 2 and opened.count(file) % 3 == 1:
                raise OSError(errno.EIO, "Input/output error")
        return real(file, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", flaky)
        assert pack(source, tmp_path / "out")["unusable"] == []
    assert_same_pack(tmp_path / "out", tmp_path / "calm")


def test_a_file_that_stays_unreadable_is_named_and_keeps_its_place(tmp_path):
    source = write_files(tmp_path / "in", by_class())
    (source / "cat/01.jpg").symlink_to("nowhere")
    wanted = [{"path": str(source / "cat/01.jpg"), "reason": "a dangling link"}]
    assert pack(source, tmp_path / "out")["unusable"] == wanted
    assert listed(tmp_path / "out") == listed(source) and contents(tmp_path / "out")[1][0] == b""


@each_route
@pytest.mark.parametrize("max_side", [32, 64])
def test_deep_images_are_refused_or_stored_through_their_range(
    tmp_path, capsys, streamed, max_side
):
    files = {f.name: f.read_bytes() for f in write_ramps(tmp_path / "ramps", "12bit", 3).iterdir()}
    source, out = as_folder_or_stream(tmp_path, files, streamed), tmp_path / "out"
    errors = refusal(capsys, "data", "pack", source, "--out", out, f"--max_side={max_side}")
    assert "value_range '[0,4095]'" in errors and not list(tmp_path.glob("out*"))
    pack(source, out, f"--max_side={max_side}", "--value_range=[0,4095]")
    for content, _ in contents(out):
        assert mean_error(decode(content, 10**6)[0, :, 0], 255 * ramp(max_side)[0]) < 2


def test_a_rare_deep_image_that_would_be_ruined_keeps_its_values(tmp_path):
    source = write_ramps(write_files(tmp_path / "in", by_class(4)), "12bit", 1)
    pack(source, tmp_path / "out", "--max_side=16")
    assert contents(tmp_path / "out")[0][0] == (source / "0.png").read_bytes()


# Each worker stalls for good at its 14th image, and leaves its process id in a file.
STALLING_PACK = """
import os, pathlib, sys, time
from mocofast.cli import main
from mocofast.data.pack import parts as pack_parts
from mocofast.data.pack.convert import Converter
pack_parts.PART_BYTES, convert, calls = 1, Converter.convert, []
def stall(self, data):
    calls.append(data)
    if len(calls) >= 14:
        pathlib.Path(sys.argv[1], str(os.getpid())).touch()
        time.sleep(600)
    return convert(self, data)
Converter.convert = stall
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("streamed", "stop", "status"), [(False, signal.SIGINT, 130), (True, signal.SIGKILL, -9)]
)
def test_an_interrupted_pack_continues(tmp_path, monkeypatch, capsys, streamed, stop, status):
    files = by_class(40)
    halves = dict(list(files.items())[:20]), dict(list(files.items())[20:])
    if streamed:
        files = {f"{number}.tar.gz": tar_of(half, "w:gz") for number, half in enumerate(halves)}
    source, out, stalled = write_files(tmp_path / "in", files), tmp_path / "out", tmp_path / "pids"
    stalled.mkdir()
    monkeypatch.setattr("mocofast.data.pack.parts.PART_BYTES", 1)
    options = "--shard_size=6", "--max_side=16"
    words = "data", "pack", source, "--out", out, *options, "--workers=2"
    process = start_warm(sys.executable, "-c", STALLING_PACK, stalled, *words)
    wait_until(lambda: len(os.listdir(stalled)) == 2, process)
    assert "Another pack" in refusal(capsys, *words)
    process.send_signal(stop)
    finish(process, status)  # It returns only once the workers have closed their output too.

    assert not out.exists()
    encode, shrunk = Converter._encode, []
    monkeypatch.setattr(Converter, "_encode", lambda *args: shrunk.append(1) or encode(*args))
    pack(source, out, *options)
    assert len(shrunk) == 16
    pack(source, tmp_path / "calm", *options)
    assert_same_pack(out, tmp_path / "calm")
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "calm"))
    assert not (tmp_path / "out.partial").exists()


@each_route
@pytest.mark.parametrize(
    "then", [["--shard_size=5"], ["--shard_size=7"], ["--max_side=16"]], ids=str
)
def test_continuing_among_the_shards_also_with_other_options(tmp_path, monkeypatch, streamed, then):
    source, out = as_folder_or_stream(tmp_path, by_class(), streamed), tmp_path / "out"
    convert, calls = Converter.convert, []

    def interrupted(self, data):
        calls.append(data)
        if len(calls) == 23:
            raise KeyboardInterrupt
        return convert(self, data)

    monkeypatch.setattr(Converter, "convert", interrupted)
    assert (
        main(["data", "pack", str(source), f"--out={out}", "--shard_size=5", "--workers=0"]) == 130
    )
    assert len(list(tmp_path.glob("out.partial/**/*.tar"))) == 4  # And no other copy.
    pack(source, out, *then)
    pack(source, tmp_path / "calm", *then)
    assert_same_pack(out, tmp_path / "calm")


def test_an_interrupted_pack_reads_again_what_the_storage_had_not_delivered(tmp_path, monkeypatch):
    source, out = write_files(tmp_path / "in", by_class()), tmp_path / "out"
    convert, calls = Converter.convert, []

    def failing(self, data):
        calls.append(data)
        if len(calls) in (2, 13):
            raise UnreadableFile("Input/output error") if len(calls) == 2 else KeyboardInterrupt
        return convert(self, data)

    monkeypatch.setattr(Converter, "convert", failing)
    words = "data", "pack", str(source), f"--out={out}", "--shard_size=5", "--workers=0"
    assert main(words) == 130
    assert not cli(*words)["unusable"]


def test_a_pack_inside_a_dataset_does_not_join_it_unnoticed(tmp_path, capsys):
    source = write_files(tmp_path / "in", {"a.tar.gz": tar_of(by_class(2), "w:gz")})
    errors = refusal(capsys, "data", "pack", source / "*", "--out", source / "out")
    assert "an unfinished pack" in errors and os.listdir(source) == ["a.tar.gz"]
    pack(source, tmp_path / "packs/first")
    assert "only its own numbers" in cli("data", "scan", tmp_path / "packs")["notes"][0]


def written_bytes():
    with open("/proc/self/io") as counters:
        return int(dict(line.split() for line in counters)["wchar:"])


@each_route
def test_each_image_is_written_once(tmp_path, streamed):
    files = {name: data[:-2] + bytes(1 << 17) + data[-2:] for name, data in by_class().items()}
    source, before = as_folder_or_stream(tmp_path, files, streamed), written_bytes()
    pack(source, tmp_path / "out", "--shard_size=10")
    assert written_bytes() - before < 1.1 * sum(map(len, files.values()))


def test_tar_finds_just_the_samples_in_a_pack_of_masked_and_unlabelled_images(tmp_path):
    members = {"a.mask.png": photo(9, "PNG"), "a.jpg": photo(0), "b.png": photo(1, "PNG")}
    write_files(tmp_path, {"in.tgz": tar_of(members | {"b.cls": b"owl"}, "w:gz")})
    pack(tmp_path / "in.tgz", tmp_path / "out")
    (shard,), found = (tmp_path / "out").glob("*.tar"), tmp_path / "found"
    found.mkdir()
    subprocess.run(["tar", "-xf", shard, "-C", found], check=True)
    wanted = {"0000000000.jpg": photo(0), "0000000001.cls": b"0", "0000000001.png": photo(1, "PNG")}
    assert {file.name: file.read_bytes() for file in found.iterdir()} == wanted


def test_a_pack_of_a_pack_keeps_names_and_classes(images, tmp_path):
    pack(images, tmp_path / "first", "--shard_size=30")
    assert pack(tmp_path / "first", tmp_path / "second", "--shard_size=70")["shards"] == 2
    assert listed(tmp_path / "second") == listed(images)
    assert contents(tmp_path / "second") == contents(images)


@pytest.mark.parametrize("form", ["folder", "pattern", "tar", "zip"])
def test_a_continued_pack_takes_the_new_bytes_of_an_edited_file(tmp_path, monkeypatch, form):
    """Its size and its modification time stay the same."""

    def write_dataset(first):
        files = {f"cat/{n}.bmp": photo(n or first, "BMP") for n in range(8)}
        files = {"tar": {"a.tar": tar_of(files)}, "zip": {"a.zip": zip_of(files)}}.get(form, files)
        for name in list(files)[: 1 if (tmp_path / "in").exists() else None]:
            os.utime(write_files(tmp_path / "in", {name: files[name]}) / name, (1e9, 1e9))

    def interrupted(self, data):
        if data == photo(6, "BMP"):
            raise KeyboardInterrupt
        return data

    write_dataset(first=100)
    source = tmp_path / ("in/*/*.bmp" if form == "pattern" else "in")
    words = "data", "pack", str(source), f"--out={tmp_path}/out", "--shard_size=2", "--workers=0"
    with monkeypatch.context() as patch:
        patch.setattr(Converter, "convert", interrupted)
        assert main(words) == 130
    time.sleep(0.02)  # The kernel's clock has ticks.
    write_dataset(first=101)
    cli(*words)
    assert [data for data, _ in contents(tmp_path / "out")] == [
        photo(n or 101, "BMP") for n in range(8)
    ]


def test_an_archives_image_has_the_same_limit_as_a_file(tmp_path, monkeypatch):
    files = by_class(12) | {"cat/large.bmp": photo(0, "BMP", (64, 64))}
    monkeypatch.setattr("mocofast.data.images.errors.MOST_FILE_BYTES", 10_000)
    for name, source in {"loose": files, "zipped": {"a.zip": zip_of(files)}}.items():
        (unusable,) = pack(write_files(tmp_path / name, source), tmp_path / f"{name}.out")[
            "unusable"
        ]
        assert unusable["reason"] == "larger than 1.5 GB"


def test_with_jpeg_other_formats_become_jpegs_and_jpegs_stay_as_they_are(tmp_path):
    (source := tmp_path / "images").mkdir()
    ramp = Image.linear_gradient("L").convert("RGB")
    for name in ("a.jpg", "b.png", "c.webp"):
        ramp.save(source / name)
    cli("data", "pack", source, f"--out={tmp_path}/packed", "--jpeg", "--workers=0")
    index = open_index(tmp_path / "packed")
    assert index.read(0) == (source / "a.jpg").read_bytes()
    for image in (Image.open(io.BytesIO(index.read(sample))) for sample in (1, 2)):
        assert image.format == "JPEG" and np.abs(np.int16(image) - np.int16(ramp)).mean() < 1
