"""Listing the images and labels in a tar (compressed or not) or a zip, and in nested archives."""

import bz2
import gzip
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

from mocofast.data.images.dicom import DICOM_HEADER_BYTES, is_dicom
from mocofast.data.readers.kinds import (
    METADATA_NAMES,
    format_of,
    is_archive,
    is_array,
    is_image,
    may_be_dicom,
    require,
    suffix_of,
)
from mocofast.data.readers.records import Listing
from mocofast.data.readers.samples import Member
from mocofast.data.readers.table import json_fields, metadata_records
from mocofast.data.readers.tar import Entry, tar_entries

DEEPEST_NESTING = 3
_ZIP_NAME_IS_UTF8, _LONGEST_LABELS = 0x800, 1 << 20
_OPENERS: dict[str | None, Any] = {"gzip": gzip.open, "xz": lzma.open, "bzip2": bz2.open}


def archive_members(
    stream: IO[bytes], archives: tuple[str, ...], listing: Listing, nesting: int = DEEPEST_NESTING
) -> Iterator[tuple[Member, Entry]]:
    """Yield each image and label file of an archive, with the entry that opens its content.

    `archives` names the enclosing archives, outermost first, and ends with this one. Inner archives
    are opened up to `nesting` levels deep. Other files are counted in `listing.ignored`.
    """
    with ExitStack() as stack:
        for entry in _entries(stream, len(archives) > 1, listing, stack):
            name = os.path.normpath(entry.name).lstrip("/")
            if any(part.startswith(".") and part != ".." for part in name.split("/")):
                # macOS adds `._` files, which are not images.
                if is_image(name) and "/._" not in f"/{name}":
                    listing.ignored.add("hidden images")
            elif is_image(name) or is_array(name):
                yield Member(name, archives), entry
            elif is_archive(name) and nesting:
                try:
                    yield from archive_members(
                        entry.open(), (*archives, name), listing, nesting - 1
                    )
                except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
                    raise tarfile.ReadError(f"in {name}: {error}") from error
            elif os.path.basename(name) in METADATA_NAMES:
                for image, fields, _ in metadata_records(entry.open(), name, listing):
                    yield Member(f"{image}.json", archives, dict(fields)), entry
            elif (labels := _labels_in(name, entry)) is not None:
                yield Member(name, archives, labels), entry
            elif may_be_dicom(name) and (dicom := _if_dicom(entry)):
                yield Member(name, archives), dicom
            else:
                listing.ignored.add(suffix_of(name))


def _if_dicom(entry: Entry) -> Entry | None:
    """Return an entry for the same file if it has DICOM's signature, or else None."""
    stream: Any = entry.open()
    # The stream is reused, since opening it again would rewind a compressed archive to its start.
    return (
        entry._replace(open=lambda: stream) if is_dicom(stream.peek(DICOM_HEADER_BYTES)) else None
    )


def _labels_in(name: str, entry: Entry) -> dict[str, str] | None:
    if name.endswith(".cls"):
        return {"cls": entry.open().read(_LONGEST_LABELS).decode("utf-8-sig", "replace").strip()}
    with suppress(ValueError, RecursionError):
        return json_fields(entry.open().read(_LONGEST_LABELS)) if name.endswith(".json") else None
    return None


def _entries(stream: Any, is_inner: bool, listing: Listing, stack: ExitStack) -> Iterator[Entry]:
    found = format_of(stream.peek(tarfile.BLOCKSIZE))
    if found == "zip":
        if is_inner:  # A zip is read from its end, so a nested one is first copied to a file.
            copy = stack.enter_context(tempfile.TemporaryFile(dir=listing.scratch))  # noqa: SIM115
            shutil.copyfileobj(stream, copy)
            stream = copy
        return _zip_entries(stack.enter_context(zipfile.ZipFile(stream)))
    if found == "zstd":
        decompressor = require("zstandard", "zstd").ZstdDecompressor()
        stream = decompressor.stream_reader(stream, read_across_frames=True)
    return tar_entries(_OPENERS[found](stream) if found in _OPENERS else stream, listing.ignored)


def _zip_entries(archive: zipfile.ZipFile) -> Iterator[Entry]:
    for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
        name = member.filename
        if not member.flag_bits & _ZIP_NAME_IS_UTF8 and name == member.orig_filename:
            # `zip` on Linux and macOS stores a name's raw bytes, which Python decodes as CP437.
            name = os.fsdecode(name.encode("cp437"))
        name = name.replace("\\", "/")
        if not name.endswith("/"):
            yield Entry(name, member.file_size, member.header_offset, partial(archive.open, member))
