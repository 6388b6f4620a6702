"""Tar shards: whole or damaged, with masks, by class, and as real writers make them."""

import io
import shutil
import subprocess
import tarfile

import pytest
from PIL import Image

from mocofast import UsageError
from mocofast.data.index import cache as listing
from mocofast.data.index.cache import open_index
from tests.data.writing import (
    by_class,
    contents,
    listed,
    photo,
    photos,
    refusal,
    tar_of,
    write_files,
)
from tests.support import cli

PHOTOS = photos()
WHOLE = tar_of(PHOTOS)
SIXTH = tarfile.open(fileobj=io.BytesIO(WHOLE)).getmembers()[5].offset  # noqa: SIM115
DAMAGED = {
    "at a header": WHOLE[:SIXTH],
    "in a header": WHOLE[: SIXTH + 100],
    "in an image": WHOLE[: SIXTH + 600],
    "empty": b"",
    "a flipped bit": WHOLE[:SIXTH] + b"\x01" + WHOLE[SIXTH + 1 :],
    "a zeroed block": WHOLE[:SIXTH] + bytes(512) + WHOLE[SIXTH + 512 :],
    "a zeroed end": WHOLE[:SIXTH].ljust(len(WHOLE), b"\0"),
    "two joined": WHOLE + WHOLE,
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_shard_is_named_however_it_is_read(tmp_path, capsys, damage):
    data = write_files(tmp_path / "data", {"0.tar": WHOLE, "1.tar": DAMAGED[damage]})
    write_files(tmp_path, {"outer.tar.gz": tar_of({"1.tar": DAMAGED[damage]}, "w:gz")})
    for source in (data, data / "{0..1}.tar", tmp_path / "outer.tar.gz"):
        errors = refusal(capsys, "data", "pack", source, "--out", tmp_path / "out", "--workers=0")
        assert "1.tar" in errors and "0.tar" not in errors and not (tmp_path / "out").exists()


def test_no_cut_goes_unnoticed(tmp_path):
    whole = tar_of({"a.jpg": b"A" * 700, "é" * 99 + ".jpg": b"B", "c.jpg": b"C" * 512})
    end = len(whole.rstrip(b"\0"))
    for length in range(0, end + 1, 128):
        (tmp_path / "0.tar").write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"0\.tar"):
            open_index(tmp_path)


def test_webdataset_labels_and_long_names(tmp_path):
    long_name = "x" * 150
    first = {"./a.cls": b"7\n", "./a.jpg": b"A", "./._a.jpg": b"", "a.json": b"{}"}
    second = {f"{long_name}.png": b"B" * 600, f"{long_name}.cls": b"3"}
    write_files(tmp_path, {"0.tar": tar_of(first), "1.tar": tar_of(second), "0.parquet": b""})
    assert listed(tmp_path) == [("a.jpg", "7"), (f"{long_name}.png", "3")]
    assert contents(tmp_path) == [(b"A", "7"), (b"B" * 600, "3")]


@pytest.mark.parametrize(
    ("main", "sides"),
    [
        ("jpg", ["mask.png"]),
        ("jpg", ["png"]),
        ("jpg", ["depth.png", "flow.png"]),
        ("rgb.png", ["gt.jpg"]),
        ("image.png", ["edges.png"]),
    ],
    ids=str,
)
def test_a_sample_gives_one_image_and_the_rest_are_noted(tmp_path, main, sides):
    # Field by field, so that a sample's files lie far apart.
    members = {f"{n:04d}.{side}": photo(0, "PNG") for side in sides for n in range(20)}
    members |= {name.replace("jpg", main): content for name, content in PHOTOS.items()}
    data = write_files(tmp_path / "data", {"0.tar": tar_of(members)})
    assert [content for content, _ in contents(data)] == list(PHOTOS.values())
    (note,) = cli("data", "scan", data)["notes"]
    assert all(f"20 .{side}" in note for side in sides)
    cli("data", "pack", data / "*.tar", "--out", tmp_path / "streamed", "--workers=0")
    assert contents(tmp_path / "streamed") == contents(data)


def test_a_few_masks_are_left_out_too(tmp_path):
    write_files(tmp_path, {"0.tar": tar_of(PHOTOS | {"0003.mask.png": b"M"})})
    assert [name for name, _ in listed(tmp_path)] == list(PHOTOS)


@pytest.mark.parametrize(
    "names",
    [
        [f"{kind}.{n}.jpg" for kind in ("cat", "dog") for n in range(100)],
        [f"2024.01.{day:02d}.jpg" for day in range(1, 9)],
        [f"{n}_jpg.rf.{n + copy:x}a1f0.jpg" for n in range(5) for copy in range(3)],
        ["st.paul.jpg", "st.louis.jpg", "1.jpg", "1.png", "2.jpg", "3.png", "face.mask.jpg"],
    ],
    ids=range(4),
)
def test_dots_in_ordinary_names_lose_no_image(tmp_path, names):
    write_files(tmp_path, {"0.tar": tar_of(dict.fromkeys(names, b"A"))})
    assert [name for name, _ in listed(tmp_path)] == names


@pytest.mark.parametrize(
    ("tars", "classes"),
    [
        (["n01.tar", "n02.tar"], ["n01", "n02"]),
        (["train/cat.tar", "train/dog.TAR"], ["cat", "dog"]),
        (["cat/000.tar", "dog/000.tar"], ["cat", "dog"]),
        (["class_0.tar", "class_1.tar"], ["class_0", "class_1"]),
        (["00000.tar", "00001.tar"], [None, None]),
        (["laion-000000.tar", "laion-000001.tar"], [None, None]),
        (["shard0.tar", "shard1.tar"], [None, None]),
        (["photos.tar"], [None]),
    ],
    ids=str,
)
def test_a_tars_name_is_the_class_unless_it_is_one_of_a_series(tmp_path, tars, classes):
    write_files(tmp_path, dict.fromkeys(tars, tar_of({"images/a.jpg": b"A"})))
    assert [label for _, label in listed(tmp_path)] == classes


def test_shards_listed_in_parallel_give_the_same_index(tmp_path, monkeypatch):
    names = [[f"{shard}-{n}.jpg" for n in range(1500 // (1 + shard))] for shard in range(5)]
    tars = {
        f"{n}.tar": tar_of({name: name.encode() for name in each}) for n, each in enumerate(names)
    }
    monkeypatch.setattr(listing, "_BYTES_FOR_A_WORKER", 1)
    index = open_index(write_files(tmp_path, tars))
    assert [index.read(i).decode() for i in range(len(index))] == [
        n for each in names for n in each
    ]


@pytest.mark.parametrize(
    "options", ["--format=gnu", "--format=posix", "--format=ustar", "--format=v7", "-b1", "-b2048"]
)
def test_gnu_tar(tmp_path, options):
    if not shutil.which("tar"):
        pytest.skip("no tar")
    files = by_class(8) | {"cat/é 1.jpg": photo(9)}
    if options in ("--format=gnu", "--format=posix"):
        files[f"dog/{'long ' * 30}.jpg"] = photo(10)
    source = write_files(tmp_path / "set", files)
    (source / "cat/link.jpg").symlink_to("00.jpg")
    subprocess.run(["tar", options, "-cf", "a.tar", "./set"], cwd=tmp_path, check=True)
    assert sorted(contents(tmp_path / "a.tar")) == sorted((c, n[:3]) for n, c in files.items())
    (kind,) = open_index(tmp_path / "a.tar").ignored
    assert "links" in kind


def test_the_webdataset_library_writes_what_we_read_and_reads_what_we_pack(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    (tmp_path / "data").mkdir()
    with webdataset.ShardWriter(f"{tmp_path}/data/train-%06d.tar", maxcount=8, verbose=0) as writer:
        for number, content in enumerate(PHOTOS.values()):
            sample = {"jpg": content, "cls": number % 3, "json": {"n": number}}
            writer.write(
                {"__key__": f"a/{number:06d}", "mask.png": Image.new("L", (8, 8)), **sample}
            )
    wanted = [(content, str(number % 3)) for number, content in enumerate(PHOTOS.values())]
    assert contents(tmp_path / "data") == wanted

    cli("data", "pack", tmp_path / "data", "--out", tmp_path / "out", "--shard_size=7")
    shards = sorted(map(str, (tmp_path / "out").glob("*.tar")))
    read = webdataset.WebDataset(shards, shardshuffle=False)
    assert [(sample["jpg"], sample["cls"].decode()) for sample in read] == wanted
