"""The files of a run besides its checkpoints. Only rank 0 writes them."""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mocofast.data.sources.unusable import Unusable
from mocofast.engine import console
from mocofast.engine.checkpoint.files import CHECKPOINTS
from mocofast.engine.config import Config
from mocofast.errors import UsageError
from mocofast.files import PARTIAL_SUFFIX, atomic_write

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """The whole lines of a JSON-lines file. A crash may have cut the last one short."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]


def _as_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.index = self.path / "index.pt"
        self.checkpoints = self.path / CHECKPOINTS
        self.metrics = self.path / "metrics.jsonl"
        self.warnings = self.path / "warnings.jsonl"
        self.unusable = self.path / "unusable.jsonl"
        self.finished = self.path / "finished"
        self._events = self.path / "tensorboard" / "events.out.tfevents.mocofast"
        self._listed: set[str] = set()

    def lock(self, held_by: ExitStack) -> None:
        """A POSIX lock: it works over NFS, ends with the process, and no worker inherits it."""
        ours = self.index.exists() or self.checkpoints.exists()
        if not ours and (self.config.exists() or self.metrics.exists()):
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

    def begin(self, config: Config, step: int) -> None:
        """Make the folder as it was after `step`, so that each later step is logged once."""
        for folder in (self.path, self.checkpoints, self._events.parent):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        self.finished.unlink(missing_ok=True)
        with atomic_write(self.config) as file:
            # A stop is one invocation's wish, and must not halt runs started from this file.
            saved = asdict(config.override({"train.stop_at_step": None}))
            yaml.safe_dump(saved, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
        rows = [row for row in read_rows(self.metrics) if row["step"] <= step]
        listed = read_rows(self.unusable)
        self._listed = {row["path"] for row in listed}
        warnings = [row for row in read_rows(self.warnings) if 0 < row["step"] <= step]
        for path, kept in (self.metrics, rows), (self.unusable, listed), (self.warnings, warnings):
            with atomic_write(path) as file:
                file.write(_as_lines(kept))
        with atomic_write(self._events) as file:
            for event in (Event(file_version="brain.Event:2"), *map(_as_event, rows)):
                RecordWriter(file).write(event.SerializeToString())

    def log(self, row: Row) -> None:
        _append(self.metrics, row)
        with self._events.open("ab") as file:
            RecordWriter(file).write(_as_event(row).SerializeToString())

    def warn(self, step: int, message: str) -> None:
        console.warn(message)
        _append(self.warnings, {"step": step, "message": message})

    def list_unusable(self, found: Iterable[Unusable]) -> None:
        for _, path, reason in found:
            if path not in self._listed:
                self._listed.add(path)
                console.warn(f"{path} is unusable ({reason}). Another image takes its place.")
                _append(self.unusable, {"path": path, "reason": reason})


def _append(path: Path, row: Row) -> None:
    with path.open("ab") as file:
        file.write(_as_lines([row]))
        file.flush()
        os.fsync(file.fileno())


def _as_event(row: Row) -> Event:
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in row.items()
        if name != "step" and value is not None
    ]
    return Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
