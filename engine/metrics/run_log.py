"""A run's record on disk: its metrics, its warnings and its unusable files. Rank 0 writes it."""

import logging
import time
from collections.abc import Iterable

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mocofast.data.sources.unusable import Unusable
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.metrics.json_lines import Row, append_row, read_rows, write_rows
from mocofast.files import atomic_write

log = logging.getLogger(__name__)


class RunLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._listed_paths: set[str] = set()

    def rewind(self, step: int) -> None:
        """Make the files as they were after `step`, so that each later step is logged once."""
        folder = self._folder
        metrics = [row for row in read_rows(folder.metrics) if row["step"] <= step]
        write_rows(folder.metrics, metrics)
        with atomic_write(folder.tensorboard_events) as file:
            for event in (Event(file_version="brain.Event:2"), *map(_as_event, metrics)):
                RecordWriter(file).write(event.SerializeToString())

        # Those of step 0 are about the config, and every start gives them again.
        warnings = [row for row in read_rows(folder.warnings) if 0 < row["step"] <= step]
        write_rows(folder.warnings, warnings)

        unusable = read_rows(folder.unusable)
        write_rows(folder.unusable, unusable)  # Without a last line that a crash cut short.
        self._listed_paths = {row["path"] for row in unusable}

    def add_metrics(self, row: Row) -> None:
        append_row(self._folder.metrics, row)
        with self._folder.tensorboard_events.open("ab") as file:
            RecordWriter(file).write(_as_event(row).SerializeToString())

    def add_warning(self, step: int, message: str) -> None:
        log.warning(message)
        append_row(self._folder.warnings, {"step": step, "message": message})

    def add_unusable(self, found: Iterable[Unusable]) -> None:
        for _, path, reason in found:
            if path not in self._listed_paths:
                self._listed_paths.add(path)
                log.warning(f"{path} is unusable ({reason}). Another image takes its place.")
                append_row(self._folder.unusable, {"path": path, "reason": reason})


def _as_event(row: Row) -> Event:
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in row.items()
        if name != "step" and value is not None
    ]
    return Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
