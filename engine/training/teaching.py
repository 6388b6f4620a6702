"""Preparing distillation before the first step: the teacher's features, and its kNN accuracy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from mocofast.base.signals import ShouldStop
from mocofast.data.source import Source
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.evaluation.features import ImageSet, Outputs
from mocofast.engine.evaluation.knn import knn_accuracy
from mocofast.engine.metrics.gain import describe_teacher, teacher_warning
from mocofast.engine.metrics.run_log import RunLog
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.cache import cached_targets
from mocofast.engine.teacher.target_file import TargetFile
from mocofast.engine.teacher.teacher_pass import TeacherPass
from mocofast.engine.training.monitor import KnnMonitor, KnnSample
from mocofast.engine.training.resume import History, require_same_teacher

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Teaching:
    config: Config
    source: Source
    runtime: Runtime
    run_log: RunLog
    history: History
    should_stop: ShouldStop

    def prepare(
        self, done: int, sample: KnnSample | None, monitor: KnnMonitor | None
    ) -> TargetFile | None:
        """Compute a cached teacher's features, and measure any teacher's kNN accuracy.

        Return the file of features, or None for a live teacher. The images of `sample` come first,
        so that a weak teacher is reported early. If `done` is 0, the student must already have been
        measured. A stop request raises `Stopped`.
        """
        targets, is_new = None, done == 0
        if self.config.moco.method.teacher == "cached":
            targets = self._cached_features(sample, is_new)
        elif sample and is_new:
            with self._cache_for(self.source) as file:
                self._measure_on_sample(self._pass_over(self.source), file, sample)
        if monitor:
            self._measure_on_monitor(monitor)
        rows = self.run_log.teacher_rows  # Only rank 0 has these rows.
        if rows and (warning := teacher_warning(rows)):
            self.run_log.add_warning(0, warning, shown=False)
        return targets

    def _cached_features(self, sample: KnnSample | None, is_new: bool) -> TargetFile:
        """Bring the features of all images up to date, and return the run folder's file of them."""
        ranks, folder = self.runtime.ranks, RunFolder(self.config.out)
        teacher_pass = self._pass_over(self.source)
        first = sample.samples.numpy() if sample else np.empty(0, np.int64)
        with self._file_of_run(folder, is_new) as file:
            if sample and is_new:
                self._measure_on_sample(teacher_pass, file, sample)
            else:
                teacher_pass.fill(file, first, retries_unusable=is_new)
            teacher_pass.fill_all(file, but=first, retries_unusable=is_new)
            ranks.on_leader(lambda: file.share_as(folder.targets) if file else None)
        if file:
            log.info(
                f"The teacher ran on {teacher_pass.computed:,} of the {len(self.source):,} images. "
                f"Their features are in {file.path}."
            )
        return TargetFile(folder.targets)

    def _measure_on_sample(
        self, teacher_pass: TeacherPass, file: TargetFile | None, sample: KnnSample
    ) -> None:
        ranks = self.runtime.ranks
        teacher_pass.fill(file, sample.samples.numpy())
        hits = sample.score(*ranks.on_leader(lambda: _outputs(file, sample)))
        if hits and ranks.leads:
            self.run_log.add_teacher(hits, self.run_log.knn_rows)
            self._report_latest()

    @contextmanager
    def _file_of_run(self, folder: RunFolder, is_new: bool) -> Iterator[TargetFile | None]:
        """Yield this run's file of teacher features on rank 0, and None on the other ranks.

        A resumed run uses the file in its own folder, and needs the teacher only for images that
        lack valid features. A new run, or one that has lost its file, uses the shared cache.
        """
        ranks = self.runtime.ranks
        find = partial(TargetFile.find, folder.targets, len(self.source), self.config.moco.dim)
        if not is_new and ranks.on_leader(lambda: bool(find())):
            yield find() if ranks.leads else None
            return
        with self._cache_for(self.source) as file:
            yield file

    @contextmanager
    def _cache_for(self, source: Source) -> Iterator[TargetFile | None]:
        self.runtime.ranks.on_leader(self._check_teacher)
        with cached_targets(source, self.config, self.runtime, self.should_stop) as file:
            yield file

    def _pass_over(self, source: Source) -> TeacherPass:
        return TeacherPass(source, self.config, self.runtime, self.should_stop, self._check_teacher)

    def _check_teacher(self) -> None:
        require_same_teacher(self.config, self.history)

    def _measure_on_monitor(self, monitor: KnnMonitor) -> None:
        ranks, rows = self.runtime.ranks, self.run_log.teacher_rows
        if ranks.any(any(row["sample"] == monitor.checksum for row in rows)):
            return

        def on_rank_0(images: ImageSet) -> Outputs:
            with self._cache_for(images.source) as file:
                self._pass_over(images.source).fill(file, images.samples.numpy())
                return _outputs(file, images)

        known, asked = on_rank_0(monitor.sets.train), on_rank_0(monitor.sets.val)
        hits = knn_accuracy(known, ranks.on_leader(lambda: asked), monitor.sets).hits
        if hits and ranks.leads:
            hits = replace(hits, checksum=monitor.checksum)
            self.run_log.add_teacher(hits, self.run_log.monitor_rows)
            self._report_latest()

    def _report_latest(self) -> None:
        latest = self.run_log.teacher_rows[-1]
        log.info(describe_teacher(latest))
        if warning := teacher_warning([latest]):
            log.warning(warning)


def _outputs(file: TargetFile | None, images: ImageSet) -> Outputs:
    """Return the teacher's features of the usable images. Ranks without the `file` get none."""
    if file is None:
        return Outputs(torch.empty(0, 0), images.samples[:0])
    features = torch.from_numpy(file.features(images.samples.numpy()))
    is_usable = (features != 0).any(1)
    return Outputs(features[is_usable], images.samples[is_usable])
