"""The mark that commands embed in their output files, so that they can recognise them later.

The mark holds a checksum of the file, so a file that was edited or saved again does not count as
mocofast's output. docs/formats.md describes its form.
"""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

Kind = Literal["weights", "features", "settings", "a picture", "a report", "timings", "predictions"]
# The file's format, which decides where the mark goes. In a "placed" file, the writer has already
# put `blank_mark` near the start. A "plain" file gets no mark.
Container = Literal[
    "zip", "gzip", "png", "pickle", "onnx", "html", "yaml", "json", "placed", "plain"
]

_MARK = re.compile(rb"mocofast output: ([a-z ]+), crc32 ([0-9a-f]{8})")
_REACH = 1024  # The mark is looked for within this many bytes of either end of the file.
# The checksum skips its own eight digits and the next four bytes, where a PNG has a chunk's CRC.
_SKIPPED = 12
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def blank_mark(kind: Kind) -> str:
    return f"mocofast output: {kind}, crc32 00000000"


@contextmanager
def marked_file(path: Path, kind: Kind, container: Container) -> Iterator[BinaryIO]:
    with path.open("w+b") as file:
        yield file
        add_mark(file, kind, container)


def add_mark(file: BinaryIO, kind: Kind, container: Container) -> None:
    """Embed mocofast's mark, with the file's checksum, in a file of the format `container`.

    `file` must be complete, and open for both reading and writing.
    """
    if container == "plain":
        return
    blank = blank_mark(kind).encode()
    text_chunk = b"tEXtComment\0" + blank
    # For each format, these are the bytes that the file ends with, and the bytes that replace them.
    old_end, new_end = {
        "zip": (b"\0\0", len(blank).to_bytes(2, "little") + blank),  # The archive's comment.
        # A gzip file gets a further, empty member, whose comment is the mark.
        "gzip": (b"", b"\x1f\x8b\x08\x10" + bytes(6) + blank + b"\0\x03" + bytes(9)),
        "png": (_PNG_END, (len(text_chunk) - 4).to_bytes(4) + text_chunk + bytes(4) + _PNG_END),
        "pickle": (b"", blank),
        "onnx": (b"", b"\x32" + bytes([len(blank)]) + blank),  # The model's `doc_string`.
        "html": (b"", b"\n<!-- " + blank + b" -->\n"),
        "yaml": (b"", b"# " + blank + b"\n"),
        "json": (b"}", b', "mark": "' + blank + b'"}\n'),
        "placed": (b"", b""),
    }[container]
    file.seek(-len(old_end), os.SEEK_END)
    file.write(new_end)
    found = _find_mark(file)
    assert found is not None
    digits = _checksum(file, found[1])
    file.seek(found[1])
    file.write(digits)
    if container == "png":
        file.write(zlib.crc32(text_chunk[: -len(digits)] + digits).to_bytes(4))


def marked_as(path: Path) -> str | None:
    """Return the kind of output that the file's mark names, such as "weights".

    Return None if mocofast did not write the file, or if it was changed since.
    """
    with path.open("rb") as file:
        if found := _find_mark(file):
            match, digits_at = found
            if match[2] == _checksum(file, digits_at):
                return match[1].decode()
    return None


def _find_mark(file: BinaryIO) -> tuple[re.Match[bytes], int] | None:
    """Return the regex match of the file's mark and the file offset of its checksum, or None."""
    for start in (max(0, file.seek(0, os.SEEK_END) - _REACH), 0):
        file.seek(start)
        if matches := list(_MARK.finditer(file.read(_REACH))):
            return matches[-1], start + matches[-1].start(2)
    return None


def _checksum(file: BinaryIO, digits_at: int) -> bytes:
    size = file.seek(0, os.SEEK_END)
    crc = zlib.crc32(size.to_bytes(8))
    for start, end in ((0, digits_at), (digits_at + _SKIPPED, size)):
        file.seek(start)
        while block := file.read(max(0, min(1 << 20, end - file.tell()))):
            crc = zlib.crc32(block, crc)
    return b"%08x" % crc
