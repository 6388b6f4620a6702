"""The index: its format, its memory, and how runs share it."""

import errno
import hashlib
import logging
import os
import random
import shutil
import struct
import tarfile
import tracemalloc
import zlib

import pytest
import torch

from mocofast import UsageError
from mocofast.base import console
from mocofast.data import spill
from mocofast.data.images.errors import ShardRewritten, UnusableImage
from mocofast.data.index import stored as formats
from mocofast.data.index.cache import open_index
from mocofast.data.index.changes import check_shards
from mocofast.data.index.index import Index
from mocofast.data.readers import samples
from mocofast.data.readers.kinds import PACKED_INDEX
from tests.data.writing import bitmaps, listed, photos, refusal, tar_of, write, write_files
from tests.support import CHECKOUT, cli, flags


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(spill, "BATCH", 16)
    monkeypatch.setattr(spill, "SORTED_AT_ONCE", 1000)
    monkeypatch.setattr(samples, "_SURVEYED_SAMPLES", 100)
    monkeypatch.setattr("mocofast.data.index.stored._VALUES_AT_ONCE", 1000)


def many_names(count):
    rng = random.Random(0)
    return [f"{rng.getrandbits(200):x}.jpg" for _ in range(count)]


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("kind", ["folder", "list", "tar"])
def test_memory_does_not_grow_with_the_names_and_the_order_stays(tmp_path, kind):
    peaks = []
    for count in (2000, 6000):
        names, source = many_names(count), tmp_path / f"{count}.{kind}"
        if kind == "folder":
            write(source, *names)
            names.sort()
        else:
            listing = "\n".join(names).encode()
            source.write_bytes(tar_of(dict.fromkeys(names, b"")) if kind == "tar" else listing)
        tracemalloc.start()
        index = open_index(source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert [index.name(sample) for sample in range(len(index))] == names
    assert peaks[1] - peaks[0] < 4000 * 50  # Each name has 54 characters.


def test_format_version_3_is_pinned(tmp_path):
    """If this fails, stored indexes no longer open: keep a reader, and raise the version."""
    names = [f"{'ab'[n % 2]}/{n}.jpg" for n in range(70)]
    write_files(tmp_path, {"0.tar": tar_of(dict.fromkeys(names, b"abc"))})
    stored = torch.load(open_index(tmp_path).file, weights_only=True)
    assert set(stored) == {
        *("format_version", "source", "listed_at", "names_digest", "probes", "ignored", "notes"),
        *(
            "samples",
            "sample_ends",
            "count",
            "fields",
            "codes /",
            "doubt",
            "label_column",
            "shards",
            "shard_stamps",
            "shard_tags",
            "checksums",
        ),
        *("watched", "watched_ends"),
    }
    assert (stored["format_version"], stored["fields"]) == (3, {"/": ["/a/", "/b/"]})
    assert stored["checksums"].tolist() == [0x41C2 - 2**15] * 70  # The CRC-32 is 0x352441C2.
    assert stored["codes /"].tolist() == [0, 1] * 35
    assert stored["names_digest"] == hashlib.sha256("\0".join(names).encode()).hexdigest()
    start, end = stored["sample_ends"].tolist()
    spans = b"".join(struct.pack("<3q", 0, 512 + 1024 * n, 3) for n in range(64, 70))
    block = zlib.decompress(bytes(stored["samples"][start:end].tolist()))
    assert block == bytes([6, 3]) + spans + "\0".join(names[64:]).encode()


@pytest.mark.parametrize(("release", "version"), [("e002587", 1), ("e81bd14", 2)])
def test_an_older_index_has_the_same_samples_as_a_new_one(tmp_path, release, version):
    with tarfile.open(CHECKOUT / "tests/release" / release / "stored.tar.xz") as archive:
        wanted = (m for m in archive if not m.name.endswith(".pt") or "index" in m.name)
        archive.extractall(tmp_path, (m for m in wanted if "_" not in m.name), filter="data")
    new = open_index(tmp_path / "images")
    for old in (
        open_index(new.location, pinned=tmp_path / "moco/index.pt"),
        open_index(tmp_path / "packed"),
    ):
        assert old.stored["format_version"] == version and check_shards(old) == []
        for ask in (Index.name, lambda index, i: index.labels.name(i), Index.read):
            assert [ask(old, i) for i in range(len(old))] == [ask(new, i) for i in range(36)]
        assert all(
            old.fingerprint[key] == new.fingerprint[key] for key in ("names_digest", "probes")
        )


@pytest.mark.parametrize("count", [128, 129, 40_000])
def test_any_number_of_classes(tmp_path, count):
    (tmp_path / "list.txt").write_text("".join(f"a.jpg c{n:05d}\n" for n in range(count)))
    assert open_index(tmp_path / "list.txt").labels[:].tolist() == list(range(count))


def test_past_the_most_classes_none_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MOST_CLASSES", 3)
    index = open_index(write(tmp_path, *(f"{n}/a.jpg" for n in range(6))))
    assert index.labels[:].tolist() == [-1] * 6 and "none is kept" in index.labels.doubt[0]


def test_indexing_shows_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    (tmp_path / "list.txt").write_text("\n".join(many_names(130)))
    with caplog.at_level(logging.INFO, "mocofast"):
        open_index(tmp_path / "list.txt")
    assert caplog.messages == [f"indexing: {n}" for n in (64, 128, 130)]


def test_a_damaged_cache_is_built_anew_and_an_unwritable_one_is_named(tmp_path, monkeypatch):
    data = write(tmp_path / "data", "a.jpg")
    os.truncate(open_index(data).file, 100)
    assert listed(data) == [("a.jpg", None)]
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    with pytest.raises(UsageError, match="XDG_CACHE_HOME"):
        open_index(data)


def pin(index, run):
    run.mkdir(parents=True, exist_ok=True)
    index.pin(run / "index.pt")
    assert os.listdir(run) == ["index.pt"]
    return run / "index.pt"


def test_runs_share_the_index_and_keep_it_when_the_cache_goes(tmp_path):
    data = write(tmp_path / "data", "a.jpg")
    index = open_index(data)
    assert all(pin(index, tmp_path / run).samefile(index.file) for run in ("a", "b", "b"))
    assert len(open_index(write(data, "b.jpg"))) == 2
    index.file.unlink()
    assert len(open_index(data, pinned=tmp_path / "a/index.pt")) == 1


def test_across_file_systems_runs_share_one_copy_or_point_to_the_pack(
    images, tmp_path, monkeypatch
):
    cli("data", "pack", images, "--out", tmp_path / "packed")
    runs, link = tmp_path / "runs", os.link

    def link_only_among_runs(source, target):
        if not source.is_relative_to(runs):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(source, target)

    monkeypatch.setattr(os, "link", link_only_among_runs)
    assert pin(open_index(tmp_path / "packed"), runs / "p").readlink().name == PACKED_INDEX
    index, other = open_index(images), open_index(shutil.copytree(images, tmp_path / "imagez"))
    first, second, third = pin(index, runs / "a"), pin(index, runs / "b"), pin(other, runs / "c")
    assert first.samefile(second) and not first.samefile(index.file) and not first.samefile(third)
    assert first.read_bytes() == index.file.read_bytes()


@pytest.fixture
def packed(images, tmp_path):
    cli("data", "pack", images, "--out", tmp_path / "packed", "--shard_size=30", "--workers=0")
    return tmp_path / "packed"


def test_a_shard_added_to_a_pack_or_lost_is_named_but_a_copy_is_fine(packed, tmp_path):
    copy = shutil.copytree(packed, tmp_path / "copy", copy_function=shutil.copy)
    assert cli("data", "scan", copy, "--workers=0")["notes"] == []
    write_files(copy, {"more.tar": tar_of(photos(2))})
    (copy / "shard-000003.tar").unlink()
    found = cli("data", "scan", copy, "--workers=0")
    lost, added = found["notes"]
    assert "lost shard-000003.tar" in lost and "more.tar was added" in added
    assert (found["usable"], len(found["unusable"])) == (90, 10)


@pytest.mark.parametrize("change", ["cut", "another shard"])
def test_a_rewritten_shard_of_a_pack_is_refused_by_name(packed, tmp_path, capsys, change):
    shard = packed / "shard-000001.tar"
    other = (packed / "shard-000002.tar").read_bytes()
    shard.write_bytes(shard.read_bytes()[:20480] if change == "cut" else other)
    for words in (["data", "scan", packed], ["pretrain", *flags(packed, tmp_path / "run")]):
        assert "shard-000001.tar was cut or rewritten" in refusal(capsys, *words)


def test_a_shard_rewritten_under_an_open_index_gives_no_other_image(tmp_path):
    index = open_index(write_files(tmp_path, {"0.tar": tar_of({"a.bmp": b"A", "b.bmp": b"B"})}))
    write_files(tmp_path, {"0.tar": tar_of({"b.bmp": b"B", "a.bmp": b"A"})})
    with pytest.raises(UnusableImage, match="rewritten"):
        index.read(0)
    with pytest.raises(UsageError, match=r"0\.tar was cut or rewritten"):
        check_shards(index)


def test_only_a_packs_own_index_is_pinned_by_a_symbolic_link(packed, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another file system")

    data = write(tmp_path / "data", "a.jpg")
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / ".cache"))
    monkeypatch.setattr(os, "link", refuse)
    assert pin(open_index(packed), tmp_path / "a").is_symlink()
    assert not pin(open_index(data), tmp_path / "b").is_symlink()


def test_an_added_shard_is_named_in_a_subfolder_and_under_a_path_with_brackets(packed, tmp_path):
    copy = shutil.copytree(packed, tmp_path / "copy [1]")
    write_files(copy, {"new/more.tar": tar_of(photos(2))})
    assert "more.tar was added" in check_shards(open_index(copy))[0]


def test_a_table_beside_tars_labels_their_members_unless_it_is_ambiguous(tmp_path):
    table = {"metadata.csv": b"file_name,label\nb.jpg,dog\na.jpg,cat\n"}
    write_files(
        tmp_path, table | {"0.tar": tar_of({"a.jpg": b"A"}), "1.tar": tar_of({"b.jpg": b"B"})}
    )
    assert listed(tmp_path) == [("a.jpg", "cat"), ("b.jpg", "dog")]
    write_files(tmp_path, {"2.tar": tar_of({"a.jpg": b"C"})})
    assert "several archives" in open_index(tmp_path).labels.doubt[0]


def test_a_table_about_the_shards_themselves_leaves_their_own_labels(tmp_path):
    shard = tar_of({"a.jpg": b"A", "a.cls": b"3"})
    write_files(tmp_path, {"0.tar": shard, "metadata.csv": b"shard,count\n0.tar,1\n"})
    assert listed(tmp_path) == [("a.jpg", "3")]


def test_an_image_replaced_under_an_open_index_is_never_given_for_the_old_one(tmp_path):
    files = bitmaps(3)
    index = open_index(write_files(tmp_path, {"0.tar": tar_of(files)}))
    write_files(tmp_path, {"0.tar": tar_of(files | {"0001.bmp": files["0002.bmp"]})})
    first, replaced, last = index.read_all(range(3))
    assert (first, last) == (files["0000.bmp"], files["0002.bmp"])
    assert isinstance(replaced, ShardRewritten)


def test_an_index_without_checksums_knows_a_rewritten_shard_by_its_probes(tmp_path):
    def write_shard(number, first):
        members = {f"{number}/{name}": data for name, data in bitmaps(20, first).items()}
        return write_files(tmp_path, {f"{number}.tar": tar_of(members)})

    write_shard(0, first=0)
    new = open_index(write_shard(1, first=20))
    stored = {k: v for k, v in new.stored.items() if k not in ("checksums", "shard_tags")}
    old = Index(stored, new.place, new.file)
    os.utime(tmp_path / "1.tar", (0, 0))
    assert "1.tar changed after indexing" in check_shards(old)[0]
    write_shard(1, first=99)
    with pytest.raises(UsageError, match=r" 1\.tar was cut or rewritten"):
        check_shards(old)


def test_a_shard_that_is_rewritten_with_its_old_time_is_refused(tmp_path):
    shards = {"0.tar": tar_of(bitmaps(9)), "new": tar_of(bitmaps(9, first=50))}
    index = open_index(write_files(tmp_path, shards))
    shutil.copystat(tmp_path / "0.tar", tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "0.tar")
    with pytest.raises(UsageError, match="rewritten"):
        check_shards(open_index(tmp_path, pinned=index.file))
