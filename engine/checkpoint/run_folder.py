"""The layout of a run folder, and taking it over at the start of a job."""

import fcntl
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import yaml

from mocofast.engine.config import Config
from mocofast.errors import UsageError
from mocofast.files import PARTIAL_SUFFIX, atomic_write


class RunFolder:
    """Every rank reads it. Only rank 0 writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.index = self.path / "index.pt"
        self.choices = self.path / "choices.json"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.warnings = self.path / "warnings.jsonl"
        self.unusable = self.path / "unusable.jsonl"
        self.finished = self.path / "finished"
        self.tensorboard_events = self.path / "tensorboard" / "events.out.tfevents.mocofast"

    def lock(self, held_by: ExitStack) -> None:
        """A POSIX lock: it works over NFS, ends with the process, and no worker inherits it."""
        is_a_run = self.index.exists() or self.checkpoints.exists()
        if not is_a_run and (self.config.exists() or self.metrics.exists()):
            raise UsageError(
                f"{self.path} has files that a run would overwrite. Use another --out."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = held_by.enter_context((self.path / ".lock").open("w"))
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror}. Use another --out."
            ) from error
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise UsageError(
                f"Another job is writing to {self.path}. Stop it, or use another --out."
            ) from error

    def begin(self, config: Config) -> None:
        """Clear away what a crash left half written, and store the config."""
        for folder in (self.path, self.checkpoints, self.tensorboard_events.parent):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self.finished.unlink(missing_ok=True)
        with atomic_write(self.config) as file:
            # A stop is one invocation's wish, and must not halt runs started from this file.
            saved = asdict(config.override({"train.stop_at_step": None}))
            yaml.safe_dump(saved, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
