import os
import shlex
import shutil
import time

import pytest

from mocofast import UsageError
from mocofast.data.index import cache
from mocofast.data.index.cache import open_index
from tests.data.writing import listed, photo, refusal, tar_of, write, write_files
from tests.support import cli, flags


def test_nested_folders_links_and_clutter(tmp_path):
    root = tmp_path / "data"
    write(root, "top.PNG", "cat/b.jpg", "cat/deep/er/a.jpeg", "../elsewhere/dog.jpg")
    write(root, "cat/._b.jpg", ".DS_Store", "cat/Thumbs.db", ".cache/x.jpg", "cat/b.txt", "old.tar")
    (root / "dog").symlink_to("../elsewhere")
    (root / "cat/link.jpg").symlink_to("b.jpg")
    (root / "cat/deep/cycle").symlink_to(root)
    (root / "itself").symlink_to("itself")
    assert listed(root) == [
        ("cat/b.jpg", "cat"),
        ("cat/deep/er/a.jpeg", "cat"),
        ("cat/link.jpg", "cat"),
        ("dog/dog.jpg", "dog"),
        ("top.PNG", None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list.txt", "a.jpg".encode("utf-16"), "not UTF-8"),
        ("list.txt", b"\n", "no images"),
        ("0.tar", b"no archive" * 99, "not a whole"),
        ("0.tar.gz", b"", "mocofast data pack"),
        ("one.jpg", b"", "single image"),
        ("list.xlsx", b"PK", "Save it as CSV"),
        ("list.txt", b"x" * 200_000, "a line of over"),
        ("list.txt", b"https://127.0.0.1/a.jpg?key=1", "lists URLs with"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_sources_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        open_index(tmp_path / name)


def test_the_index_is_cached_outside_and_rebuilt_when_stale(tmp_path, monkeypatch):
    write(tmp_path, "a/deep/1.jpg")
    for folder in (tmp_path, tmp_path / "a", tmp_path / "a/deep"):
        os.utime(folder, (1e9, 1e9))
    open_index(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "find_contents", None)
        assert len(open_index(tmp_path)) == 1
    write(tmp_path, "a/deep/2.jpg")
    assert len(open_index(tmp_path)) == 2
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["1.jpg", "2.jpg", "a", "deep"]


def test_what_is_ignored_is_counted_by_suffix(tmp_path, capsys):
    data = write(tmp_path / "data", *(f"{n}.CR2" for n in range(20)), "a.txt", ".DS_Store")
    assert "Ignored: 20 .cr2, 1 .txt" in refusal(capsys, "data", "scan", data)
    write_files(data, {"only.png": photo(0, "PNG")})
    (data / "unmounted").symlink_to("/no/such/folder")
    found = cli("data", "scan", data)
    assert found["usable"] == 1
    assert found["ignored"] == {".cr2": 20, ".txt": 1, "dangling links, perhaps to folders": 1}
    error = refusal(capsys, "pretrain", *flags(data, tmp_path / "run")).splitlines()[-1]
    assert "fewer than one batch" in error and "20 .cr2" in error


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"0.tar.gz": b""}, ""),
        ({"a.zip": b"", "b.zip": b"", "cover.jpg": b""}, ""),
        ({"data/train.parquet": b"", "README.md": b""}, ""),
        ({"train.parquet": b""}, "train.parquet"),
        ({"0.tar": tar_of({"a.jpg": b"A"}, "w:gz")}, ""),
        ({"train.tar": tar_of({"n01.tar": tar_of({"a.jpg": b"A"})})}, "train.tar"),
        ({"0.tgz": b"", "1.tgz": b""}, "{0..1}.tgz"),
    ],
    ids=range(7),
)
def test_other_commands_name_the_pack_command(trained, tmp_path, capsys, files, path):
    data = write_files(tmp_path / "data", files)
    source = str(data / path)
    for words in (
        ["data", "scan", source],
        ["data", "preview", f"--data.path={source}", f"--out={tmp_path}/a.png"],
        ["pretrain", *flags(source, tmp_path / "run")],
        ["embed", trained, "--data", source, "--out", tmp_path / "a.npz"],
    ):
        assert f"mocofast data pack {shlex.quote(source)} --out" in refusal(capsys, *words)


def settle(root):
    """As an archive with fixed time stamps leaves them."""
    for path in (root, *root.rglob("*")):
        os.utime(path, (1e9, 1e9), follow_symlinks=False)
    return root


def test_a_dataset_unpacked_anew_with_the_same_time_stamps_is_listed_anew(tmp_path):
    assert len(open_index(settle(write(tmp_path / "data", "a/1.jpg")))) == 1
    shutil.rmtree(tmp_path / "data")
    assert len(open_index(settle(write(tmp_path / "data", "a/1.jpg", "a/2.jpg")))) == 2
    time.sleep(0.02)  # The kernel's clock has ticks.
    assert len(open_index(settle(write(tmp_path / "data", "a/3.jpg")))) == 3  # Over the old one.


def test_so_is_a_list_that_was_edited_to_the_same_size(tmp_path):
    listing = write(tmp_path, "1.jpg") / "list.txt"
    for label in ("cat", "dog"):
        time.sleep(0.02)
        listing.write_text(f"1.jpg {label}\n")
        settle(tmp_path)
        assert open_index(listing).labels.classes == [label]


@pytest.mark.parametrize("name", ["dogs", "dogs.v2"])
def test_a_linked_folder_that_comes_back_is_noticed(tmp_path, monkeypatch, name):
    data = write(tmp_path / "data", "cats/1.jpg")
    (data / name).symlink_to(tmp_path / "mount/dogs")
    open_index(settle(data))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "find_contents", None)
        assert open_index(data).labels.classes == ["cats"]
    settle(write(tmp_path / "mount", "dogs/1.jpg"))
    assert open_index(data).labels.classes == ["cats", name]
