"""A run's log files of metrics, kNN accuracy, warnings and unusable images. Rank 0 writes them."""

import logging
import time
from collections.abc import Callable, Iterable
from operator import methodcaller
from pathlib import Path

from mocofast.data.unusable import Unusable
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.hits import Hits
from mocofast.engine.metrics.gain import best_row, comparable, knn_row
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
        self.monitor_rows: list[Row] = []
        # The monitor's accuracies that only metrics.jsonl has, from before the run had a
        # monitor.jsonl.
        self._monitored_in_metrics: list[Row] = []
        self.knn_rows: list[Row] = []  # kNN accuracy on a sample of the run's own images.
        # The teacher's kNN accuracy, on the monitor's images or on that sample.
        self.teacher_rows: list[Row] = []
        self.ending: Ending = "failed"

    @property
    def seconds(self) -> float:
        """Return the run's elapsed time: this job's, plus earlier jobs' up to the resumed step."""
        return self._earlier_seconds + time.perf_counter() - self._started

    def rewind(self, step: int, trackers: Iterable[str]) -> None:
        """Cut the log files back to `step`, where the run resumes, and start the named trackers.

        Each later step is then logged only once, even if an earlier job had got further.
        """
        folder = self._folder
        metrics = [row for row in read_rows(folder.metrics, "step") if row["step"] <= step]
        if step == 0:
            metrics = []  # The monitor measures the start again.
        self._earlier_seconds = metrics[-1].get("seconds", 0.0) if metrics else 0.0
        write_rows(folder.metrics, metrics)
        self._trackers = {name: make_tracker(name, folder.path) for name in trackers}
        self._tell_trackers(methodcaller("rewind", metrics))

        self.knn_rows = _measurements_until(step, folder.knn)
        self.monitor_rows = _measurements_until(step, folder.monitor)
        self.teacher_rows = _measurements_until(step, folder.teacher)
        steps = {row["step"] for row in self.monitor_rows}
        self._monitored_in_metrics = [
            {"step": row["step"], "top1": row["knn_top1"]}
            for row in metrics
            if "knn_top1" in row and row["step"] not in steps
        ]

        # The warnings of step 0 are dropped: they are about the config, and every start gives them
        # again.
        self._warnings = [
            row for row in read_rows(folder.warnings, "step") if 0 < row["step"] <= step
        ]
        write_rows(folder.warnings, self._warnings)

        unusable = read_rows(folder.unusable, "path")
        write_rows(folder.unusable, unusable)  # Rewriting drops a last line that a crash cut short.
        self._listed_paths = {row["path"] for row in unusable}

    def add_metrics(self, row: Row) -> None:
        self._append(self._folder.metrics, row)
        self._tell_trackers(methodcaller("log", row))
        if self._on_metrics:
            self._on_metrics(dict(row))

    def add_knn(self, step: int, hits: Hits) -> None:
        self.knn_rows.append(knn_row(step, hits, self.knn_rows))
        self._append(self._folder.knn, self.knn_rows[-1])

    def add_monitored(self, step: int, hits: Hits) -> None:
        row = knn_row(step, hits, self.monitor_rows) | {"held_out": hits.held_out}
        # Rows are compared only with step 0, so later ones need not store their long `hits`.
        if step:
            del row["hits"]
        self.monitor_rows.append(row)
        self._append(self._folder.monitor, row)

    def add_teacher(self, hits: Hits, of_student: list[Row]) -> None:
        row = knn_row(0, hits, of_student)
        row |= {"held_out": hits.held_out} if of_student is self.monitor_rows else {}
        self.teacher_rows.append(row)
        self._append(self._folder.teacher, row)

    @property
    def monitored_start(self) -> float | None:
        """Return the kNN accuracy on `monitor.val` at step 0.

        Return None unless it was measured on the same images as the monitor's latest row.
        """
        starts = (row["top1"] for row in comparable(self.monitor_rows) if row["step"] == 0)
        return next(starts, None)

    def best_steps(self) -> set[int]:
        """Return the steps with the best kNN accuracy, on `monitor.val` and on the run's images.

        In a tie, the later step wins. Step 0 is never included.
        """
        curves = self._monitored_in_metrics, *map(comparable, (self.monitor_rows, self.knn_rows))
        return {best_row(curve)["step"] for curve in curves if curve} - {0}

    def close(self) -> None:
        self._tell_trackers(methodcaller("close", self.ending))

    def _tell_trackers(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            # Training does not need the tracker, so no error may stop it.
            except Exception as error:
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


def _measurements_until(step: int, file: Path) -> list[Row]:
    """Drop the rows after `step` from a file of kNN measurements, and return the rest.

    At step 0 all rows are dropped, since the run then measures its start again.
    """
    rows = [row for row in read_rows(file, "top1") if row["step"] <= step] if step else []
    if file.exists():
        write_rows(file, rows)
    return rows
