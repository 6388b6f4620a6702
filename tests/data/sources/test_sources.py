import io
import os
import tarfile

import pytest

from mocofast import UsageError
from mocofast.data.sources import index as index_module
from mocofast.data.sources.index import open_index


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def listed(path):
    index = open_index(path)
    classes = [index.classes[label] if label >= 0 else None for label in index.labels]
    return [(index.name(i), classes[i]) for i in range(len(index))]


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
    "text",
    [
        "set/b/é 1.jpg\nset/a/2.jpg\n",
        "\ufeffset/b/é 1.jpg\r\n\r\n./set/a/2.jpg \r\n\r\n",
        "\nset/b/é 1.jpg\rset/a/2.jpg",
    ],
)
def test_a_list_file_however_it_was_saved(tmp_path, text):
    write(tmp_path, "set/b/é 1.jpg", "set/a/2.jpg")
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert listed(tmp_path / "list.txt") == [("set/b/é 1.jpg", "b"), ("set/a/2.jpg", "a")]
    assert open_index(tmp_path / "list.txt").read(1) == b"set/a/2.jpg"


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_webdataset_shards(tmp_path):
    long_name = "x" * 150
    write_tar(
        tmp_path / "0.tar", {"./a.cls": b"7\n", "./a.jpg": b"A", "./._a.jpg": b"", "a.json": b"{}"}
    )
    write_tar(tmp_path / "1.tar", {f"{long_name}.png": b"B" * 600, f"{long_name}.cls": b"3"})
    assert listed(tmp_path) == [("a.jpg", "7"), (f"{long_name}.png", "3")]
    assert [open_index(tmp_path).read(i) for i in range(2)] == [b"A", b"B" * 600]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list.txt", "a.jpg".encode("utf-16"), "not UTF-8"),
        ("list.txt", b"\n", "no images"),
        ("0.tar", b"no archive" * 99, "not a whole"),
        ("0.tar.gz", b"", "mocofast data pack"),
        ("one.jpg", b"", "single image"),
    ],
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
        patch.setattr(index_module, "list_images", None)
        assert len(open_index(tmp_path)) == 1
    write(tmp_path, "a/deep/2.jpg")
    assert len(open_index(tmp_path)) == 2
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["1.jpg", "2.jpg", "a", "deep"]
