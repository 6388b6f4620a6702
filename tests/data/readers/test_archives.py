"""Compressed and nested archives give what the same files give in a plain tar."""

import io
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import fsspec  # noqa: F401
import pytest

from tests.data.writing import (
    assert_same_pack,
    by_class,
    contents,
    listed,
    pack,
    photo,
    photos,
    refusal,
    tar_of,
    write_files,
)
from tests.support import cli

pytestmark = pytest.mark.usefixtures("short_pauses")

FILES = {f"set/{name}": content for name, content in by_class(12).items()}
FILES |= {"set/dog/é.jpg": photo(20), "set/README": b"", "__MACOSX/set/cat/._00.jpg": b""}


def zip_of(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def zstd_of(members):
    return pytest.importorskip("zstandard").compress(tar_of(members))


WRITERS = {
    "a.tar.gz": lambda members: tar_of(members, "w:gz"),
    "a.tar.xz": lambda members: tar_of(members, "w:xz"),
    "a.tbz2": lambda members: tar_of(members, "w:bz2"),
    "a.tar.zst": zstd_of,
    "a.ZIP": zip_of,
    "really gzip.tar": lambda members: tar_of(members, "w:gz"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_compression_whole_and_damaged(tmp_path, capsys, name):
    whole = WRITERS[name](FILES)
    write_files(tmp_path, {name: whole, "plain.tar": tar_of(FILES)})
    pack(tmp_path / "plain.tar", tmp_path / "plain", "--shard_size=5")
    packed = pack(tmp_path / name, tmp_path / "out", "--shard_size=5")
    assert (packed["images"], packed["shards"], packed["ignored"]) == (
        13,
        3,
        {"without a suffix": 1},
    )
    assert_same_pack(tmp_path / "out", tmp_path / "plain")
    assert contents(tmp_path / "out") == [(c, n[4:7]) for n, c in list(FILES.items())[:13]]

    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for damaged in [whole[:middle]] + [flipped] * ("zst" not in name):  # That one has no checksum.
        (tmp_path / name).write_bytes(damaged)
        errors = refusal(capsys, "data", "pack", tmp_path / name, "--out", tmp_path / "bad")
        assert f"{name} is not a whole" in errors


@pytest.mark.parametrize("outer", ["a.tar", "a.tar.gz", "a.ZIP"])
@pytest.mark.parametrize("inner", ["a.tar", "a.tar.gz", "a.ZIP"])
def test_an_archive_of_class_archives_as_imagenet_comes(tmp_path, outer, inner):
    writers, classes = WRITERS | {"a.tar": tar_of}, {"n01": photos(3), "n02": photos(4, first=2)}
    members = {name + inner[1:]: writers[inner](files) for name, files in classes.items()}
    pack(write_files(tmp_path / "in", {outer: writers[outer](members)}), tmp_path / "out")
    wanted = [(content, name) for name, files in classes.items() for content in files.values()]
    assert contents(tmp_path / "out") == wanted


def test_gnu_tar_with_gzip_and_the_labels_far_from_their_images(tmp_path):
    if not shutil.which("tar"):
        pytest.skip("no tar")
    files = photos(9) | {f"{n:04d}.cls": b"%d" % (n % 2) for n in range(9)}
    write_files(tmp_path / "set", files)
    subprocess.run(["tar", "-czf", "../a.tgz", *files], cwd=tmp_path / "set", check=True)
    pack(tmp_path / "a.tgz", tmp_path / "out")
    assert listed(tmp_path / "out") == [(f"{n:04d}.jpg", str(n % 2)) for n in range(9)]


def test_compressed_shards_among_plain_ones_are_packed_too(tmp_path, capsys):
    files = {f"{n}.tar": tar_of(photos(2, first=2 * n)) for n in (0, 2)}
    source = write_files(tmp_path / "in", files | {"1.tar.gz": tar_of(photos(2, first=2), "w:gz")})
    assert "mocofast data pack" in refusal(capsys, "data", "scan", source)
    pack(source, tmp_path / "out", "--workers=2")
    assert [content for content, _ in contents(tmp_path / "out")] == list(photos(6).values())


def test_a_compressed_copy_or_a_stray_zip_beside_shards_adds_nothing(tmp_path):
    files = {f"{n}.tar": tar_of(photos(2, first=2 * n)) for n in (0, 1)}
    strays = {"0.tar.gz": tar_of(photos(2), "w:gz"), "annotations.zip": zip_of(photos(1))}
    source = write_files(tmp_path / "in", files | strays)
    for out, path in ("local", source), ("url", f"file://{source}"):
        packed = pack(path, tmp_path / out)
        assert (packed["images"], packed["ignored"]) == (4, {".tar.gz": 1, ".zip": 1})
    assert pack(source / "{1.tar,annotations.zip}", tmp_path / "named")["images"] == 3


def test_an_archive_among_a_shards_images_is_noted_and_pack_opens_it(tmp_path):
    write_files(tmp_path, {"a.tar": tar_of(photos(3) | {"more.zip": zip_of(photos(2, first=3))})})
    assert "1 archives inside" in cli("data", "scan", tmp_path / "a.tar")["notes"][0]
    assert pack(tmp_path / "a.tar", tmp_path / "out")["images"] == 5


def test_a_range_takes_just_its_shards_and_names_a_missing_one(tmp_path, capsys):
    source = write_files(
        tmp_path / "in", {f"{n:03d}.tar": tar_of(photos(1, n)) for n in range(8, 12)}
    )
    pack(source / "{009..010}.tar", tmp_path / "out")
    assert [name for name, _ in listed(tmp_path / "out")] == ["0009.jpg", "0010.jpg"]
    for pattern, cause in {
        "{010..012}.tar": "012.tar: No such file",
        "*.zip": "Nothing matches",
        "{0..99999999999}.tar": "over 1,000,000 files",
    }.items():
        assert cause in refusal(capsys, "data", "pack", source / pattern, "--out", tmp_path / "x")


@pytest.mark.parametrize("pattern", ["a{000..011}", "{8..11}", "{a,b}/{03..1}x", "{,c}d", "{e}"])
def test_braces_expand_as_in_bash(tmp_path, pattern):
    in_bash = subprocess.check_output(["bash", "-c", f"echo {{x,y}}{pattern}.jpg"], text=True)
    found = listed(tmp_path / f"{{x,y}}{pattern}.jpg")
    assert [name for name, _ in found] == in_bash.split()


def test_an_archive_is_streamed_not_loaded(tmp_path):
    padded = photo(0)[:-2] + bytes(1 << 19) + b"\xff\xd9"
    inner = tar_of({f"{n}.jpg": padded for n in range(64)})
    write_files(tmp_path, {"a.zip": zip_of({"inner.tar": inner})})
    tracemalloc.start()
    assert pack(tmp_path / "a.zip", tmp_path / "out")["images"] == 64
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(inner) / 4


@pytest.mark.parametrize(
    ("source", "module", "extra"),
    [
        ("a.parquet", "pyarrow", "parquet"),
        ("a.tar.zst", "zstandard", "zstd"),
        ("s3://bucket/a.tar", "s3fs", "s3"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys, source, module, extra):
    monkeypatch.chdir(
        write_files(tmp_path, {"a.parquet": b"PAR1", "a.tar.zst": b"\x28\xb5\x2f\xfd"})
    )
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    assert f"mocofast[{extra}]" in refusal(capsys, "data", "pack", source, "--out", "out")
