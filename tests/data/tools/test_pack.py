import io
import os

import numpy as np
from PIL import Image

from mocofast.cli import main
from mocofast.data.sources.index import PACKED_INDEX, open_index
from tests.data.sources.test_sources import listed, write
from tests.support import cli, picture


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
    assert np.array_equal(plain.labels, source.labels)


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
