"""File helpers: the cache folder, file locks, scratch folders and atomic writes."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mocofast.base.errors import UsageError

PARTIAL_SUFFIX = ".partial"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mocofast")


@contextmanager
def locked(file: Path, if_busy: str = "") -> Iterator[None]:
    """Hold an exclusive lock on `file` for the duration of the block.

    By default, wait for any other process or thread that holds the lock. If `if_busy` is given and
    another process holds the lock, raise `UsageError` with that message instead.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    # Both kinds of lock work over NFS and are released when the process ends. `lockf` takes a POSIX
    # lock, which forked workers do not inherit.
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
    """Create an empty folder at `path`, yield it, and delete it when the block ends.

    Anything already at `path` is deleted first. With a fixed name, that clears away what a killed
    process left behind.
    """
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Re-raise an out-of-space error from the block as an `OSError` that names `path`.

    The error of a failed write names no file, and torch hides it behind a `RuntimeError`.
    """
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` only if the block succeeds.

    The file is synced to disk first, so `path` is never left half written.
    """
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


def atomic_copy(original: Path, path: Path) -> None:
    with original.open("rb") as source, atomic_write(path) as copy:
        shutil.copyfileobj(source, copy)


def link_first(originals: Iterable[Path], path: Path, symbolic: bool = False) -> bool:
    """Atomically make `path` a link to the first of `originals` that can be linked.

    Return whether one could. A hard link fails if the original is on another file system, or
    belongs to someone else.
    """
    link = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    link.unlink(missing_ok=True)
    for original in originals:
        with suppress(OSError):
            (os.symlink if symbolic else os.link)(original, link)
            break
    else:
        return False
    link.replace(path)
    # `replace` leaves the temporary link behind if both names were already the same file.
    link.unlink(missing_ok=True)
    return True
