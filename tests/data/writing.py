"""Small datasets on disk, and what an index makes of them."""

import io
import tarfile

import numpy as np
from PIL import Image

from mocofast.cli import main
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from tests.support import cli, picture


def photo(seed, format="JPEG", size=(24, 32)):
    Image.fromarray(picture(seed, *size)).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def photos(count=20, first=0):
    return {f"{number:04d}.jpg": photo(number) for number in range(first, first + count)}


def bitmaps(count, first=0, side=8):
    """Files whose names and sizes do not depend on `first`, as their pixels do."""
    files = {}
    for number in range(count):
        pixels = np.random.default_rng(first + number).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
        files[f"{number:04d}.bmp"] = buffer.getvalue()
    return files


def by_class(count=32):
    return {f"{('cat', 'dog')[n % 2]}/{n:02d}.jpg": photo(n) for n in range(count)}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write(root, *names):
    """Each file holds its own name."""
    return write_files(root, {name: name.encode() for name in names})


def ramp(width=64):
    return np.tile(np.linspace(0, 1, width), (48, 1))


# From black to white, in what each kind of file has for that.
DEEP = {
    "12bit": (np.uint16, 4095, "png"),
    "float-unit": (np.float32, 1, "tif"),
    "float-wide": (np.float32, 10000, "tif"),
    "int32": (np.int32, 255, "tif"),
}


def write_ramps(folder, kind, count):
    dtype, white, suffix = DEEP[kind]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray((ramp() * white).astype(dtype)).save(folder / f"{number}.{suffix}")
    return folder


def pack(source, out, *options):
    return cli("data", "pack", source, "--out", out, "--workers=0", *options)


def tar_of(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def listed(path, **keys):
    """Each sample's name and class."""
    index = open_index(path, DataConfig(**keys))
    return [(index.name(i), index.labels.name(i) or None) for i in range(len(index))]


def contents(path, **keys):
    """Each sample's bytes and class."""
    index = open_index(path, DataConfig(**keys))
    return [(index.read(i), index.labels.name(i) or None) for i in range(len(index))]


def assert_same_pack(first, second):
    shards = [
        {path.name: path.read_bytes() for path in out.glob("*.tar")} for out in (first, second)
    ]
    assert shards[0] and shards[0] == shards[1]
    assert listed(first) == listed(second)


def refusal(capsys, *words):
    """The message of a command that must exit with status 2."""
    capsys.readouterr()
    assert main([*map(str, words)]) == 2
    output, errors = capsys.readouterr()
    assert output == ""
    return errors
