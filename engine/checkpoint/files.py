"""Reading and writing checkpoints. The format is in docs/formats.md."""

import argparse
import io
import logging
import pickle
import re
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.errors import StorageAway, TrainingError, UsageError
from mocofast.files import atomic_write

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAME = re.compile(r"step-(?P<step>\d+)(-milestone)?\.pt")


class DamagedCheckpoint(UsageError):
    """The file is not as it was written."""


class Checkpoint(NamedTuple):
    path: Path
    content: dict[str, Any]


def list_checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    matches = {path: _NAME.fullmatch(path.name) for path in folder.glob("step-*")}
    steps = {path: int(match["step"]) for path, match in matches.items() if match}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    """Ours or the authors'. Nothing in the file is executed."""
    try:
        # torch.load does not look at the archive's checksums. Old files are not archives.
        if verify and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise ValueError(f"the checksum of {member} is wrong")
        # Training scripts often store their arguments, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"{path} is damaged, or holds objects besides tensors, which are never loaded."
        ) from error
    except Exception as error:  # Damage surfaces as many kinds, from zipfile and from torch.
        cause = str(error).split(". ")[0] or type(error).__name__
        raise DamagedCheckpoint(f"{path} is damaged or is no checkpoint ({cause}).") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is no checkpoint: it holds a {type(content).__name__}.")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer mocofast. Upgrade to read it.")
    return content


def read_newest(folder: Path) -> Checkpoint | None:
    """The newest whole checkpoint, or None if the folder has none at all."""
    candidates = list_checkpoints(folder)
    for path in candidates:
        try:
            return Checkpoint(path, read_checkpoint(path))
        except DamagedCheckpoint as damage:
            log.warning(f"{damage} Trying the one before it.")
    if candidates:
        raise UsageError(f"Every checkpoint in {folder} is damaged. Restore one, or start anew.")
    return None


class CheckpointWriter:
    """Writes in the background, one at a time, and prunes only after a new one is on disk."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[TrainingError | None] | None = None

    def save(self, content: Mapping[str, Any], milestone: bool) -> None:
        """Does nothing after a failed write, which `failure` goes on reporting."""
        if not self.failure(wait=True):
            name = f"step-{content['step']:09d}{'-milestone' if milestone else ''}.pt"
            path = self._folder.checkpoints / name
            self._pending = self._thread.submit(self._write, content, path)

    def failure(self, wait: bool) -> TrainingError | None:
        if self._pending and (wait or self._pending.done()):
            return self._pending.result()
        return None

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, content: Mapping[str, Any], path: Path) -> TrainingError | None:
        # Straight to a file, torch.save would hide a full disk behind an error of its own.
        serialised = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **content}, serialised)

        def write_and_prune() -> None:
            with atomic_write(path) as file:
                file.write(serialised.getbuffer())
            ordinary = [p for p in list_checkpoints(path.parent) if "milestone" not in p.name]
            for old in ordinary[self._keep :]:
                old.unlink()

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
