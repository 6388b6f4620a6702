"""Files: where cached ones go, locking one, and writing one whole or not at all."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mocofast.base.errors import UsageError

PARTIAL_SUFFIX = ".partial"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mocofast")


@contextmanager
def locked(file: Path, if_busy: str = "") -> Iterator[None]:
    """It waits for any other process or thread, or else refuses with the message `if_busy`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    # Both work over NFS and end with the process. No worker inherits a POSIX lock.
    lock = fcntl.lockf if if_busy else fcntl.flock
    with file.open("a") as stream:
        try:
            lock(stream, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_busy else 0))
        except (BlockingIOError, PermissionError) as error:
            raise UsageError(if_busy) from error
        try:
            yield
        finally:
            lock(stream, fcntl.LOCK_UN)  # Closing is not enough if a process was forked meanwhile.


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Under a fixed name, so that what a killed process left is cleared away."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """A failed write names no file, and torch hides it behind an error of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with naming_a_full_disk(path), partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # The rename itself survives a power cut only once the folder is synced.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
