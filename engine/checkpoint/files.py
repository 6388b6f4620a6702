"""Reading and writing checkpoints. The format is in docs/formats.md."""

import errno
import io
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mocofast.base.errors import StorageAway, TrainingError, UsageError
from mocofast.base.files import atomic_write
from mocofast.engine.checkpoint.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAME = re.compile(r"step-\d+(-milestone)?\.pt")


class DamagedCheckpoint(UsageError):
    """The error for a checkpoint file that is corrupt, or holds objects that are never loaded."""


class Checkpoint(NamedTuple):
    path: Path
    content: dict[str, Any]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.split("-")[1])


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoint files in `folder`, from the latest step to the earliest."""
    named = [path for path in folder.glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(named, key=step_of, reverse=True)


def set_aside(folder: Path, after_step: int, suffix: str) -> None:
    """Rename the checkpoints later than `after_step`, so that they end in `suffix` and not `.pt`.

    A renamed checkpoint is neither read, nor counted towards the number of checkpoints to keep.
    """
    for path in list_checkpoints(folder):
        if step_of(path) > after_step:
            path.rename(path.with_suffix(suffix))


def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    """Load a checkpoint of mocofast or of the MoCo authors onto the CPU, executing nothing in it.

    With `verify`, the checksums of the file's zip archive are tested first.
    """
    try:
        # The file is opened only once, since a live run may delete it at any moment.
        with path.open("rb") as file:
            # torch.load ignores the zip archive's checksums. Files in torch's older format are not
            # archives, and have none.
            if verify and zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    if member := archive.testzip():
                        raise ValueError(f"the checksum of {member} is wrong")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # zipfile and torch raise many types of error for a damaged file.
        raise _cause(error, path) from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a checkpoint: it holds a {type(content).__name__}.")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer mocofast. Upgrade to read it.")
    return content


def _cause(error: Exception, path: Path) -> Exception:
    """Return the exception to show the user for an `error` in loading the checkpoint at `path`.

    The file is called damaged only if neither a lack of memory nor the storage is at fault.
    """
    # torch's allocator for the host has no error type of its own.
    from_allocator = isinstance(error, RuntimeError) and "alloc" in str(error).lower()
    if from_allocator or isinstance(error, MemoryError):
        return TrainingError(
            f"There is too little memory to load {path}. Give the job more, and run it again."
        )
    # EINVAL means damage: a damaged archive makes its reader seek to an invalid offset.
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
        return UsageError(f"Cannot read {path}: {error.strerror}.")
    if isinstance(error, pickle.UnpicklingError):
        return DamagedCheckpoint(
            f"{path} is damaged, or holds objects besides tensors, which are never loaded."
        )
    cause = str(error).split(". ")[0] or type(error).__name__
    return DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({cause}).")


def read_newest(folder: Path) -> Checkpoint | None:
    """Load the newest undamaged checkpoint in `folder`, or return None if it has no checkpoints.

    Damaged checkpoints are skipped with a warning. If all are damaged, raise `UsageError`.
    """
    candidates = list_checkpoints(folder)
    for path in candidates:
        try:
            return Checkpoint(path, read_checkpoint(path))
        except DamagedCheckpoint as damage:
            log.warning(f"{damage} Trying the one before it.")
        except UsageError:
            if os.path.lexists(path):
                raise
            # A live run has just replaced the file with a newer checkpoint.
            return read_newest(folder)
    if candidates:
        raise UsageError(f"Every checkpoint in {folder} is damaged. Restore one, or start anew.")
    return None


class CheckpointWriter:
    """Writes checkpoints in a background thread, one at a time, and deletes the old ones.

    Old checkpoints are deleted only after a new one is on disk. Milestones are never deleted.
    """

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[TrainingError | None] | None = None

    def save(
        self, content: Mapping[str, Any], milestone: bool, spared: Collection[int | None] = ()
    ) -> None:
        """Wait for the previous write, and then start to write `content` as a checkpoint.

        The checkpoints of the `spared` steps are not deleted, however old they are. After a failed
        write this does nothing, and `failure` goes on reporting the error.
        """
        if not self.failure(wait=True):
            name = f"step-{content['step']:09d}{'-milestone' if milestone else ''}.pt"
            path = self._folder.checkpoints / name
            self._pending = self._thread.submit(self._write, content, path, spared)

    def save_start(self, content: Mapping[str, Any]) -> None:
        if not self.failure(wait=True):
            self._pending = self._thread.submit(self._write, content, self._folder.start, ())

    def failure(self, wait: bool) -> TrainingError | None:
        if self._pending and (wait or self._pending.done()):
            return self._pending.result()
        return None

    def close(self) -> None:
        self._thread.shutdown()

    def _write(
        self, content: Mapping[str, Any], path: Path, spared: Collection[int | None]
    ) -> TrainingError | None:
        # Serialise to memory first: writing straight to a file, torch.save would hide a full disk
        # behind an error of its own.
        serialised = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **content}, serialised)

        def write_and_prune() -> None:
            with atomic_write(path) as file:
                file.write(serialised.getbuffer())
            if path != self._folder.start:
                self._folder.unsaved.unlink(missing_ok=True)
                self._prune(spared)

        try:
            self._folder.write(write_and_prune)
        except StorageAway as outage:
            return outage
        except OSError as error:
            return TrainingError(
                f"Cannot write {path} ({serialised.tell() / 1e6:.0f} MB): {error.strerror}. "
                "The earlier checkpoints are whole. Make room, then run the same command again."
            )
        return None

    def _prune(self, spared: Collection[int | None]) -> None:
        stored = list_checkpoints(self._folder.checkpoints)
        ordinary = [path for path in stored if "milestone" not in path.name]
        for old in ordinary[self._keep :]:
            if step_of(old) not in spared:
                old.unlink()
