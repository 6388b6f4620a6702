"""The layout of a run folder, and taking it over at the start of a job."""

import fcntl
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import yaml

from mocofast.engine.config import Config, flatten
from mocofast.errors import UsageError
from mocofast.files import PARTIAL_SUFFIX, atomic_write, wait_for_storage
from mocofast.outputs import is_stored_state

_DATASETS = ("data.path", "monitor.train", "monitor.val")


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

    def is_a_run(self) -> bool:
        """The index is the first file that a run writes."""
        stored = self.index, *self.checkpoints.glob("step-*.pt")
        return any(file.is_file() and is_stored_state(file) for file in stored)

    def stored_epochs(self) -> int | None:
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            return int(yaml.safe_load(self.config.read_bytes())["train"]["epochs"])
        return None

    def lock(self, held_by: ExitStack) -> None:
        """A POSIX lock: it works over NFS, ends with the process, and no worker inherits it."""
        written = self.config, self.index, self.choices, self.metrics, self.warnings, self.unusable
        if any(file.exists() for file in written) and not self.is_a_run():
            raise UsageError(
                f"{self.path} has files that a run would overwrite. Use another --out."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = held_by.enter_context((self.path / ".lock").open("a"))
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

    def write(self, work: Callable[[], None]) -> None:
        """Do `work`, and do it again if the folder's storage went away meanwhile."""
        while True:
            if not self._is_present():
                wait_for_storage(f"The run folder {self.path} is gone.", self._is_present)
            try:
                return work()
            except OSError:
                if self._is_present():
                    raise

    def _is_present(self) -> bool:
        return os.path.exists(self.config) or os.path.exists(self.checkpoints)

    def begin(self, config: Config) -> None:
        """Clear away what a crash left half written, and store the config."""
        for folder in (self.path, self.checkpoints):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self.finished.unlink(missing_ok=True)
        # So that `pretrain --out RUN` continues from any working folder.
        values = flatten(asdict(config))
        paths = {k: os.path.abspath(os.path.expanduser(values[k])) for k in _DATASETS if values[k]}
        # A stop is one invocation's wish, and must not halt runs started from this file.
        saved = asdict(config.override({**paths, "train.stop_at_step": None}))
        with atomic_write(self.config) as file:
            yaml.safe_dump(saved, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
