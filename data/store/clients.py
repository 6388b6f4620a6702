"""The `Client` interface that each kind of storage implements, and the client for local files."""

import errno
import glob
import hashlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, NamedTuple

from mocofast.data.images.errors import UnreadableFile, UnusableImage, require_bytes

FOLDER, UNKNOWN_SIZE = -1, 1 << 62  # Special values of `Version.size`.
COARSEST_CLOCK_NS = 2_000_000_000  # Some file systems round a file's time this coarsely.
LARGE_READ = 1 << 23
CONNECTIONS = 64  # The most that a process keeps open to one server.
_OPEN_SHARDS = 256


class Version(NamedTuple):
    """A file's size, modification time and tag, which are compared to detect a change to it."""

    size: int
    modified_ns: int  # The modification time, or 0 for a remote file.
    tag: int  # A hash of a local file's change time and inode, or of an object's ETag.

    @property
    def shows_changes(self) -> bool:
        """Whether a change to the file would also change this version.

        It is False if the server gave neither an ETag nor a time, which a negative tag marks.
        """
        return self.tag >= 0


class StatusError(OSError):
    """Raised when a web server replies with an HTTP status that is not a success."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"{status} {reason or ''}".strip())
        self.status = status


def is_refusal(error: Exception) -> bool:
    """Return whether the error is a server's final refusal, such as 404, which no retry can fix."""
    # `StatusError` and the errors of gcsfs, Azure and Hugging Face carry the HTTP status.
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    return (
        isinstance(error, FileNotFoundError | PermissionError)
        # S3 reports an invalid range if the object is empty, or ends before the range starts.
        or getattr(error, "errno", None) == errno.EINVAL
        or "Credentials" in type(error).__name__
        or str(error).startswith(("Forbidden:", "Bad Request:"))  # gcsfs's 403 and 400.
    )


def version_of_object(size: int, *stamps: object) -> Version:
    """Return the `Version` of a remote file, with a tag that is a hash of the `stamps`.

    `stamps` are the server's change markers, such as the ETag, and any may be None. If all are
    missing, the tag is -1.
    """
    return Version(size, 0, tag_of(*stamps) if any(stamps) else -1)


def tag_of(*values: object) -> int:
    """Return a 56-bit hash of the values, which is the same in every process."""
    return int.from_bytes(hashlib.sha256(ascii(values).encode()).digest()[:7])


def skip(file: IO[bytes], count: int) -> None:
    if file.seekable():
        file.seek(count, os.SEEK_CUR)
        return
    while count and (skipped := file.read(min(count, LARGE_READ))):
        count -= len(skipped)


class Client(ABC):
    may_have_replicas = False  # Whether an unchanged file's tag may differ between servers.

    @abstractmethod
    def version(self, path: str) -> Version: ...

    @abstractmethod
    def open_at(self, path: str, start: int) -> IO[bytes]: ...

    @abstractmethod
    def read(self, path: str, start: int, size: int | None) -> bytes:
        """Read `size` bytes from the offset `start`, or a whole image file if `size` is None.

        The result is shorter than `size` only if the file ends first.
        """

    @abstractmethod
    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        """Yield `(name, is_folder)` for each entry. `is_folder` is None for a dangling link."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...


class _OpenShard:
    """A file descriptor that closes once no thread reads from it any more."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)


class Local(Client):
    def __init__(self) -> None:
        self._open_shard = lru_cache(_OPEN_SHARDS)(_OpenShard)

    def version(self, path: str) -> Version:
        status = os.stat(path)
        size = FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size
        return Version(size, status.st_mtime_ns, tag_of(status.st_ctime_ns, status.st_ino))

    def open_at(self, path: str, start: int) -> IO[bytes]:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        if not file.seekable():
            raise UnusableImage("not a regular file")
        file.seek(start)
        return file

    def read(self, path: str, start: int, size: int | None) -> bytes:
        try:
            if size is not None:
                shard = self._open_shard(path)
                return os.pread(shard.number, size, start)
            with self.open_at(path, 0) as file:
                return file.read(require_bytes(os.fstat(file.fileno()).st_size))
        except OSError as error:
            # Cached file descriptors may be stale, or may hide that their mount is gone.
            self._open_shard.cache_clear()
            if os.path.islink(path) and not os.path.exists(path):
                raise UnreadableFile("a dangling link") from error
            raise

    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        with os.scandir(folder) as scan:
            for entry in scan:
                is_dangling = entry.is_symlink() and not os.path.exists(entry)
                yield entry.name, None if is_dangling else entry.is_dir()

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)
