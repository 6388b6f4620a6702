"""The layout of a run's output folder, and how a job locks and prepares it when it starts."""

import os
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from mocofast.base import outages
from mocofast.base.config_files import read_checked_yaml
from mocofast.base.errors import StorageAway, UsageError
from mocofast.base.files import PARTIAL_SUFFIX, atomic_write, locked
from mocofast.engine.config import Config


class RunFolder:
    """The paths of the files in a run's output folder. All ranks read them. Only rank 0 writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.index = self.path / "index.pt"
        self.choices = self.path / "choices.json"
        self.loader = self.path / "loader.json"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.warnings = self.path / "warnings.jsonl"
        self.unusable = self.path / "unusable.jsonl"
        self.knn = self.path / "knn.jsonl"
        self.monitor = self.path / "monitor.jsonl"
        self.teacher = self.path / "teacher.jsonl"
        self.targets = self.path / "targets.npy"
        self.start = self.path / "start.pt"
        self.finished = self.path / "finished"
        # This marker file tells a run that has not saved yet from one whose checkpoints were
        # removed.
        self.unsaved = self.path / ".unsaved"

    def is_a_run(self) -> bool:
        """Return whether the folder holds a mocofast run, judging by the files in it.

        The dataset's index is the first file that a run writes, and a run with no index writes the
        `unsaved` marker first. Either of those, or a mocofast checkpoint, identifies a run.
        """
        stored = self.index, *self.checkpoints.glob("step-*.pt")
        has_stored = any(file.is_file() and _has_format_version(file) for file in stored)
        return has_stored or self.unsaved.exists()

    def is_continued_by(self, asked: Config, has_dataset: bool = False) -> bool:
        """Return whether a job with the `asked` config resumes the run in this folder.

        A run with no checkpoint has nothing to lose, so a job that gives a dataset (by `data.path`,
        or from Python if `has_dataset`) starts a new run in its place.
        """
        has_saved = any(self.checkpoints.glob("step-*.pt"))
        return (has_saved or not (asked.data.path or has_dataset)) and self.is_a_run()

    def stored_config(self) -> Config | None:
        """Return the config that the run's latest start saved, or None if missing or damaged."""
        with suppress(OSError, UnicodeError, yaml.YAMLError, UsageError):
            values = yaml.safe_load(read_checked_yaml(self.config))
            return Config.of_stored_run(values) if isinstance(values, dict) else None
        return None

    def lock(self, held_by: ExitStack) -> None:
        logs = self.metrics, self.knn, self.monitor, self.teacher, self.warnings, self.unusable
        state = self.index, self.start, self.targets
        written = self.config, self.choices, self.loader, *state, *logs
        if any(file.exists() for file in written) and not self.is_a_run():
            raise UsageError(
                f"{self.path} has files that a run would overwrite. Use another --out."
            )
        busy = f"Another job is writing to {self.path}. Stop it, or use another --out."
        try:
            held_by.enter_context(locked(self.path / ".lock", busy))
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror}. Use another --out."
            ) from error

    def write(self, work: Callable[[], None]) -> None:
        """Call `work`, which writes to the folder, and retry it if the storage is unavailable."""

        def attempt() -> None:
            try:
                if self._is_present():
                    return work()
            except OSError:
                if self._is_present():
                    raise
            raise StorageAway(f"The run folder {self.path} is gone.")

        outages.retrying(attempt, outages.OUTAGE_S)

    def _is_present(self) -> bool:
        return os.path.exists(self.config) or os.path.exists(self.checkpoints)

    def begin(self, config: Config, is_new: bool) -> None:
        """Prepare the folder for a job: delete partial files, reset markers, save the config."""
        for folder in (self.path, self.checkpoints):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self.finished.unlink(missing_ok=True)
        if is_new:
            self.unsaved.touch()
        else:
            self.unsaved.unlink(missing_ok=True)
        # `train.stop_at_step` applies to one invocation only. If it were saved, it would also halt
        # the runs that are started from this config file.
        saved = config.override({"train.stop_at_step": None}).stored()
        with atomic_write(self.config) as file:
            yaml.safe_dump(saved, file, encoding="utf-8", allow_unicode=True, sort_keys=False)


def _has_format_version(file: Path) -> bool:
    """Return whether a `.pt` file has the `format_version` key that marks mocofast's own files.

    This searches the file's raw bytes, so it needs no torch and executes nothing.
    """
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                with archive.open(name) as stream:
                    return b"format_version" in stream.read(1 << 24)
    return False
