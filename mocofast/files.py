"""Files: where cached ones go, writing one whole or not at all, and storage that is away."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mocofast.errors import StorageAway

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"
OUTAGE_S = 120
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_POLL_S = 0.2


def wait_for_storage(
    problem: str, is_back: Callable[[], bool], should_stop: Callable[[], bool] | None = None
) -> None:
    log.warning(f"{problem} Waiting up to {OUTAGE_S} s for it.")
    deadline = time.monotonic() + OUTAGE_S
    while not is_back():
        if time.monotonic() > deadline or (should_stop and should_stop()):
            raise StorageAway(f"{problem} Check that its storage is mounted.")
        time.sleep(_POLL_S)
    log.info("The storage is back.")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mocofast")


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
