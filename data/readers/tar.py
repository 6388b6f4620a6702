"""Reading a tar file to its end, and detecting whether it is truncated or damaged."""

import os
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple, Self, cast

from mocofast.data.readers.records import Ignored

_PADDING = tarfile.RECORDSIZE  # By default, writers pad a tar to a multiple of this size.
_LARGEST_PADDING = 1 << 22


class Entry(NamedTuple):
    """A file in an archive. It can be opened only until the next entry is taken."""

    name: str
    size: int
    offset: int
    open: Callable[[], IO[bytes]]


class _StrictHeader(tarfile.TarInfo):
    """A tar header class that raises `ReadError` when a header is broken or cut off.

    By default, `tarfile` would silently treat that as the end of the archive.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            is_broken = isinstance(error, tarfile.InvalidHeaderError)  # type: ignore[attr-defined]
            cause = "a header is broken" if is_broken else "it is cut off"
            raise tarfile.ReadError(f"{cause} at byte {archive.offset:,}") from error


def tar_entries(stream: IO[bytes], ignored: Ignored) -> Iterator[Entry]:
    """Yield the regular files of a tar, seeking only forward in the stream.

    Links and sparse files are counted in `ignored`. Raise `tarfile.TarError` for any damage that
    would lose files.
    """
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            # `tarfile` would otherwise keep every member in memory.
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isreg() and not member.issparse():
                opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, member))
                yield Entry(member.name, member.size, member.offset_data, opener)
            elif not member.isdir():
                ignored.add("links or sparse files in a tar (see `tar -h --hard-dereference`)")
        _require_only_padding(stream, end=archive.offset)


def _require_only_padding(stream: IO[bytes], end: int) -> None:
    """Raise `tarfile.ReadError` unless only normal zero padding follows the tar's apparent `end`.

    A block of zeros marks the end of a tar, but it may also be a hole that a crash or an unfinished
    download left.
    """
    while rest := stream.read(1 << 16):
        if rest.strip(b"\0"):
            raise tarfile.ReadError(
                f"data follows its end at byte {end:,}: a part is zeroed, or tars were joined"
            )
    size = stream.tell()
    # `tar -b` may pad by as much as the largest power of two that divides the file's size.
    largest_power_of_two = size & -size
    padding = max(_PADDING, min(largest_power_of_two, _LARGEST_PADDING))
    if size - end >= 2 * tarfile.BLOCKSIZE + padding:
        raise tarfile.ReadError(f"it holds only zeros from byte {end:,} on")


def is_header_of(header: bytes, size: int, name: str, sample: int) -> bool:
    """Return whether a tar header block belongs to the expected image, by its size and its name.

    The header must hold the image's original name or, in a packed shard, its sample number. For a
    long or non-ASCII name, only the size is compared.
    """
    if header[124:136].strip(b"\0 ").lstrip(b"0") != (b"%o" % size).lstrip(b"0"):
        return False
    if len(name) > 90 or not name.isascii():  # The header may hold only a part of such a name.
        return True
    return os.path.basename(name).encode() in header or header.startswith(b"%010d." % sample)
