"""The files of a tar, compressed or not, or of a zip, and of the archives inside it."""

import bz2
import gzip
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from mocofast.data.readers.kinds import ARCHIVE_SUFFIXES, compression_of
from mocofast.data.readers.records import Ignored
from mocofast.data.readers.samples import is_hidden_member, wanted_name
from mocofast.data.readers.tar import Entry, tar_entries
from mocofast.data.store import require

DEEPEST_NESTING = 3
_ZIP_NAME_IS_UTF8 = 0x800


@contextmanager
def damage_in(name: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise tarfile.ReadError(f"in {name}: {error}") from error


def archive_files(
    stream: IO[bytes], scratch: Path, ignored: Ignored, inside: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Entry]]:
    """Each image and label under its tidy name, with the inner archives that it lies in."""
    with ExitStack() as stack:
        for entry in _entries(stream, scratch if inside else None, ignored, stack):
            name = os.path.normpath(entry.name).lstrip("/")
            is_archive = name.lower().endswith(ARCHIVE_SUFFIXES) and not is_hidden_member(name)
            if is_archive and len(inside) < DEEPEST_NESTING:
                with damage_in(name):
                    yield from archive_files(entry.open(), scratch, ignored, (*inside, name))
            elif wanted := wanted_name(entry, ignored):
                yield inside, entry._replace(name=wanted)


def _entries(
    stream: IO[bytes], scratch: Path | None, ignored: Ignored, stack: ExitStack
) -> Iterator[Entry]:
    """A zip is read from its end. One that lies in another archive is copied to `scratch` first."""
    compression = compression_of(stream.peek(tarfile.BLOCKSIZE))  # type: ignore[attr-defined]
    if compression != "zip":
        return tar_entries(stack.enter_context(_decompressed(stream, compression)), ignored)
    if scratch is not None:
        copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
        stream = copy
    return _zip_entries(stack.enter_context(zipfile.ZipFile(stream)))


def _decompressed(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    if compression is None:
        return stream
    if compression == "zstd":
        zstandard = require("zstandard", "zstd", "Reading a .zst file")
        reader = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        return cast(IO[bytes], reader)
    openers = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open}
    return cast(IO[bytes], openers[compression](stream))  # type: ignore[operator]


def _zip_entries(archive: zipfile.ZipFile) -> Iterator[Entry]:
    for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
        name = member.filename
        if not member.flag_bits & _ZIP_NAME_IS_UTF8 and name == member.orig_filename:
            # Linux's and macOS's `zip` store a name's own bytes, which Python reads as DOS text.
            name = os.fsdecode(name.encode("cp437"))
        name = name.replace("\\", "/")
        if not name.endswith("/"):
            yield Entry(name, member.file_size, member.header_offset, partial(archive.open, member))
