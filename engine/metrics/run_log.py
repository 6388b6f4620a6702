"""A run's record: its metrics, its warnings and its unusable files. Rank 0 writes it."""

import logging
import time
from collections.abc import Callable, Iterable
from operator import methodcaller
from pathlib import Path

from mocofast.data.unusable import Unusable
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.metrics.gain import knn_row
from mocofast.engine.metrics.json_lines import Row, append_row, read_rows, write_rows
from mocofast.engine.metrics.trackers.choice import make_tracker
from mocofast.engine.metrics.trackers.tracker import Ending, Tracker

log = logging.getLogger(__name__)
OnMetrics = Callable[[Row], object]


class RunLog:
    def __init__(self, folder: RunFolder, on_metrics: OnMetrics | None = None) -> None:
        self._folder, self._on_metrics = folder, on_metrics
        self._started, self._earlier_seconds = time.perf_counter(), 0.0
        self._trackers: dict[str, Tracker] = {}
        self._listed_paths: set[str] = set()
        self._warnings: list[Row] = []
        self.monitored: dict[int, float] = {}  # The monitor's accuracy, by step.
        self.knn_rows: list[Row] = []  # Of the sample of the run's own images.
        self.ending: Ending = "failed"

    @property
    def seconds(self) -> float:
        """This job's, and those that earlier jobs took for the steps that stand."""
        return self._earlier_seconds + time.perf_counter() - self._started

    def rewind(self, step: int, trackers: Iterable[str]) -> None:
        """Make the files as they were after `step`, so that each later step is logged once."""
        folder = self._folder
        metrics = [row for row in read_rows(folder.metrics, "step") if row["step"] <= step]
        if step == 0:
            metrics = []  # The monitor measures the start again.
        self.monitored = {row["step"]: row["knn_top1"] for row in metrics if "knn_top1" in row}
        self._earlier_seconds = metrics[-1].get("seconds", 0.0) if metrics else 0.0
        write_rows(folder.metrics, metrics)
        self._trackers = {name: make_tracker(name, folder.path) for name in trackers}
        self._tell_trackers(methodcaller("rewind", metrics))

        self.knn_rows = [row for row in read_rows(folder.knn, "hits") if row["step"] <= step]
        if step == 0:
            self.knn_rows = []
        write_rows(folder.knn, self.knn_rows)

        # Those of step 0 are about the config, and every start gives them again.
        self._warnings = [
            row for row in read_rows(folder.warnings, "step") if 0 < row["step"] <= step
        ]
        write_rows(folder.warnings, self._warnings)

        unusable = read_rows(folder.unusable, "path")
        write_rows(folder.unusable, unusable)  # Without a last line that a crash cut short.
        self._listed_paths = {row["path"] for row in unusable}

    def add_metrics(self, row: Row) -> None:
        self._append(self._folder.metrics, row)
        if "knn_top1" in row:
            self.monitored[row["step"]] = row["knn_top1"]
        self._tell_trackers(methodcaller("log", row))
        if self._on_metrics:
            self._on_metrics(dict(row))

    def add_knn(self, step: int, hits: str, sample: int) -> None:
        """A dataset may come back with other labels, and so with another `sample`."""
        alike = (row for row in self.knn_rows if row.get("sample") == sample)
        start = next((row for row in alike if row["step"] == 0), None)
        self.knn_rows.append(knn_row(step, hits, start) | {"sample": sample})
        self._append(self._folder.knn, self.knn_rows[-1])

    def best_steps(self) -> set[int]:
        """By the monitor, and by the sample. Step 0 is no candidate, and a tie is the later's."""
        sampled = {row["step"]: row["top1"] for row in self.knn_rows}
        curves = (
            [(top1, step) for step, top1 in curve.items() if step]
            for curve in (self.monitored, sampled)
        )
        return {max(curve)[1] for curve in curves if curve}

    def close(self) -> None:
        self._tell_trackers(methodcaller("close", self.ending))

    def _tell_trackers(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:  # Whatever it is, training does not need the tracker.
                del self._trackers[name]
                log.warning(f"Logging to {name} has failed ({error}). The next start catches up.")

    def add_warning(self, step: int, message: str, shown: bool = True) -> None:
        if shown:
            log.warning(message)
        row = {"step": step, "message": message}
        if row not in self._warnings:  # An earlier start from this step may have given it.
            self._append(self._folder.warnings, row)

    def add_unusable(self, found: Iterable[Unusable]) -> None:
        for _, path, reason in found:
            if path not in self._listed_paths:
                self._listed_paths.add(path)
                log.warning(f"{path} is unusable ({reason}). Another image takes its place.")
                self._append(self._folder.unusable, {"path": path, "reason": reason})

    def _append(self, file: Path, row: Row) -> None:
        self._folder.write(lambda: append_row(file, row))
