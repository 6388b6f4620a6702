"""The training loop, which runs the steps, and logs, measures and saves between them.

All ranks go through it in lockstep.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from mocofast.base.errors import StorageAway, TrainingError
from mocofast.base.signals import ShouldStop, Stopped
from mocofast.data.loader import Loader, Views
from mocofast.data.profiler_range import profiler_range
from mocofast.data.unusable import Unusable, UnusableTally
from mocofast.engine.checkpoint.files import CheckpointWriter, set_aside
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.metrics.collapse import CollapseWatch
from mocofast.engine.metrics.gauges import effective_rank
from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.reporter import MetricsReporter
from mocofast.engine.metrics.run_log import RunLog
from mocofast.engine.metrics.throughput import Throughput, ThroughputMeter
from mocofast.engine.training.monitor import KnnMonitor, KnnSample
from mocofast.engine.training.phases import Phases
from mocofast.engine.training.resume import History
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.teaching import Teaching
from mocofast.engine.training.watchdog import finishes_soon, stop_watching, watch_for_hang
from mocofast.engine.weights.module_checks import output_to_store
from mocofast.engine.weights.pretrained import Pretrained

log = logging.getLogger(__name__)


class _Status(NamedTuple):
    """One rank's news after a step, sent to all ranks so that they stop or fail together."""

    signalled: bool
    new_unusable: list[Unusable]
    write_failure: TrainingError | None


class Diverged(TrainingError):
    """The error raised when training diverges: its steps are not finite, or it has collapsed."""


@dataclass(kw_only=True)
class Loop:
    config: Config
    ranks: Ranks
    loader: Loader
    phases: Phases
    run_log: RunLog
    reporter: MetricsReporter
    monitor: KnnMonitor | None
    sample: KnnSample | None
    teaching: Teaching | None
    history: History
    writer: CheckpointWriter
    should_stop: ShouldStop  # Says whether this process has received a stop signal.

    def __post_init__(self) -> None:
        self._unusable = UnusableTally(self.loader.source, self.config.data.max_unusable)
        self._throughput = ThroughputMeter(self.ranks.device)
        norm = self.history.healthy_norm or self._weights_norm()
        self._collapse = CollapseWatch(self.step.method.chance_loss, norm)

    @property
    def step(self) -> TrainStep:
        return self.phases.step

    def run(self, done: int, last: int) -> int:
        """Train from step `done` to step `last`, or until any rank gets a stop signal.

        Return the number of steps that the run has then done in total.
        """
        self._done = self._logged = self._saved = done
        self._last = last
        try:
            self._measure_start()
            if self.teaching and done < last:
                stop_watching()
                targets = self.teaching.prepare(done, self.sample, self.monitor)
                self.phases.make_batch.targets = targets
                self._throughput.restart()
            while self._train_at_one_size():
                self._grow()
            self.finish_saving()
            if self._done >= last:
                self._measure_end()
        except Diverged:
            raise  # Nothing is saved, since the last checkpoints are better than these weights.
        except Stopped:
            self._save_what_is_good()
            self.finish_saving()
        except Exception as error:
            self._save_what_is_good()
            # A signal ends the wait for storage, and is then a stop like any other.
            is_stop = isinstance(error, StorageAway) and self.should_stop()
            if not is_stop or self.writer.failure(wait=True):
                raise
        finally:
            stop_watching()
        return self._done

    def _measure_start(self) -> None:
        if self.monitor and self._done == 0:
            accuracy = self._run_monitor(self.monitor)
            if self.ranks.leads:
                self.reporter.report_start(accuracy)
        if self.sample is None and self._done == 0 and self.ranks.leads:
            self._save_start()
        # On a resume, this makes up for a measurement that a stop cut short.
        self._measure_sample_if_due()
        self._throughput.restart()

    def _measure_end(self) -> None:
        """Measure kNN accuracy at the last step, unless that has been done already.

        The final verdict needs that figure, even if the last step is not the end of an epoch.
        """
        if monitor := self.monitor:
            rows = ((row["step"], row["sample"]) for row in self.run_log.monitor_rows)
            # Only rank 0 has the rows.
            if not self.ranks.any((self._done, monitor.checksum) in rows):
                self._run_monitor(monitor)
        self._measure_sample()

    def _run_monitor(self, monitor: KnnMonitor) -> float:
        """Measure, record and return the kNN monitor's accuracy. A signal raises `Stopped`."""
        stop_watching()  # The monitor may rightly take longer than a step is allowed to.
        hits = monitor.measure(Pretrained(self.config, self.step.tensors()), self.should_stop)
        if self.ranks.leads:
            self.run_log.add_monitored(self._done, hits)
        return hits.top1

    def _train_at_one_size(self) -> bool:
        """Train through the steps at the current resolution. Return whether the run goes on."""
        steps = range(self._done, min(self._last, self.phases.current.steps.stop))
        sampler = self.phases.sampler(self.loader.source.groups)
        views = self.loader.stream(sampler.plan, steps, self.should_stop)
        with closing(views):
            return self._train(self._once_all_ranks_have(views)) and self._done < self._last

    def _grow(self) -> None:
        """Switch training to the next resolution.

        The last step at the old resolution has been saved, so a failure here loses nothing.
        """
        self.phases.change_to(self.phases.schedule.phase_of(self._done))
        if self.ranks.leads:
            log.info(f"step {self._done}: the resolution grows to {self.phases.current.size} px")
        self._throughput.restart()

    def _train(self, views: Iterator[Views]) -> bool:
        """Train one step on each batch of `views`. Return False if the loop is to stop.

        It stops after a signal, and after the job's last step.
        """
        watch_for_hang(self.config.train.timeout_s)
        for batch, unusable in self.phases.make_batch.stream(views, first=self._done):
            self._sums_before = self.step.meters.tensor.clone()
            with self._throughput.step(), profiler_range("step"):
                self.phases.run_step(batch)
            self._done += 1
            self.reporter.advance(self._done)
            stopping = self._sync_status(unusable) or self._done == self._last
            if self._finish_step(self._done, stopping):
                return False
            self._measure_sample_if_due()
            watch_for_hang(self.config.train.timeout_s)
        return True

    def _finish_step(self, done: int, stopping: bool) -> bool:
        """Check for a collapse, log and save, if any is due after step `done`.

        Return whether the loop is to stop.
        """
        train = self.config.train
        milestone = self._at_epoch_multiple(done, train.milestone_every)
        monitored = self.monitor is not None and (
            self._at_epoch_multiple(done, self.config.monitor.every)
            or done == train.total_steps(self.phases.steps_per_epoch)
        )
        ends_a_size = done == self.phases.current.steps.stop
        logs = stopping or ends_a_size or monitored or done % train.log_every == 0
        saves = stopping or ends_a_size or milestone or done % train.checkpoint_every == 0
        if not (logs or saves or self._collapse.streak):
            return False  # Nearly every step ends here, so the host does not wait for the device.

        self._collapse.review(self.step.meters.read_since(self._sums_before), self._weights_norm())
        patience = 1 if done == self._last else train.max_bad_steps
        has_collapsed = self._collapse.streak >= patience
        if logs or has_collapsed:
            stopping |= self._log_and_monitor(done, monitored)
        if has_collapsed:
            self._stop_collapsed(done)
        if saves or stopping or (monitored and done in self.run_log.best_steps()):
            self.save(done, milestone)
        return stopping

    def _once_all_ranks_have(self, views: Iterator[Views]) -> Iterator[Views]:
        """Yield each batch of `views` only once every rank has loaded its own share.

        If one rank's loader fails, all ranks raise an error, so that none waits for it in the key
        shuffle.
        """
        while True:
            loaded, failure = None, None
            try:
                loaded = next(views, None)
            except Exception as error:
                failure = error
            if self.ranks.any(failure is not None):
                causes = self.ranks.gather_objects(str(failure or ""))
                is_outage = not self.ranks.any(not isinstance(failure, StorageAway | None))
                if is_outage and self.ranks.any(self.should_stop()):
                    raise Stopped
                raise failure or TrainingError(f"Another rank could not load: {max(causes)}")
            if loaded is None:
                return
            yield loaded

    def _save_what_is_good(self) -> None:
        """Try to save the last completed step on rank 0, after a failure or a stop.

        This makes no collective call, since another rank may be gone.
        """
        if not self.ranks.leads or self._done == self._saved or self.step.is_updating:
            return
        # A second failure, such as a broken device or a full disk, must not hide the first.
        with suppress(Exception):
            if not finishes_soon(self.ranks.device):
                return
            if self._logged < self._done:
                self._log(self._done, {})
        with suppress(Exception):
            milestone = self._at_epoch_multiple(self._done, self.config.train.milestone_every)
            self.save(self._done, milestone)
            if not self.writer.failure(wait=True):
                log.warning(f"Step {self._done} is saved. The same command continues from it.")

    def save(self, done: int, milestone: bool = False) -> None:
        history = self.history
        if self._collapse.is_healthy:
            history.healthy_step = done
        history.healthy_norm = self._collapse.healthy_norm
        if self.ranks.leads:
            tensors = self.step.snapshot()
            state = {"history": asdict(history), "tensors": tensors}
            state |= output_to_store(self.config, tensors)
            spared = {history.healthy_step, *history.finished_steps, *self.run_log.best_steps()}
            self.writer.save(self._description(done) | state, milestone, spared)
        self._saved = done

    def _save_start(self) -> None:
        """Save the query backbone's weights at step 0, for `mocofast similar --before`."""
        tensors = self.step.tensors().items()
        backbone = {n: t.cpu().clone() for n, t in tensors if n.startswith("query.backbone.")}
        state = {"tensors": backbone} | output_to_store(self.config, backbone)
        self.writer.save_start(self._description(0) | state)

    def _description(self, done: int) -> dict[str, Any]:
        dataset = self.loader.source.fingerprint.copy()
        if groups := self.loader.source.groups:
            dataset["groups"] = groups.digest
        return {"step": done, "config": self.config.stored(), "dataset": dataset}

    def finish_saving(self) -> None:
        """Wait on all ranks until the latest checkpoint is on disk.

        If a rank exited earlier, the launcher would kill rank 0 while it writes.
        """
        self._sync_status([], wait_for_disk=True)

    def _sync_status(self, unusable: list[Unusable], wait_for_disk: bool = False) -> bool:
        """Share stop signals, unusable files and write failures among the ranks.

        All ranks then stop, or fail, at the same step. Return whether any rank got a stop signal.
        """
        own = _Status(
            signalled=self.should_stop(),
            new_unusable=self._unusable.unseen(unusable),
            write_failure=self.writer.failure(wait_for_disk),
        )
        if not self.ranks.any(any(own)):  # Nearly every step ends here, after one tiny all-reduce.
            return False
        statuses = self.ranks.gather_objects(own)
        new = self._unusable.add(each for status in statuses for each in status.new_unusable)
        if self.ranks.leads:
            self.run_log.add_unusable(new)
        self._unusable.refuse_too_many()
        for status in statuses:
            if status.write_failure:
                raise status.write_failure
        return any(status.signalled for status in statuses)

    def _measure_sample_if_due(self) -> None:
        if self.sample and self.sample.is_due(self._done):
            self._measure_sample()

    def _measure_sample(self) -> None:
        # A stored row without `groups` is measured again, since it let related images vote for each
        # other.
        is_known = any(
            row["step"] == self._done and "groups" in row for row in self.run_log.knn_rows
        )
        if self.sample is None or self.ranks.any(is_known):  # Only rank 0 has the rows.
            return
        stop_watching()
        hits = self.sample.measure(Pretrained(self.config, self.step.tensors()), self.should_stop)
        if hits and self.ranks.leads:
            self.run_log.add_knn(self._done, hits)
            self.reporter.report_sample(self.run_log.knn_rows[-1])
        self._throughput.restart()

    def _log_and_monitor(self, done: int, monitored: bool) -> bool:
        """Log a row of metrics, after running the kNN monitor if `monitored` is true.

        Return whether a signal cut the monitor short. Raise `Diverged` after too many non-finite
        steps.
        """
        extra, cut_short = {}, False
        throughput = self._throughput.read()
        if self.monitor and monitored:
            try:
                extra = {"knn_top1": self._run_monitor(self.monitor)}
            except Stopped:
                cut_short = True
        self._log(done, extra, throughput)
        self._stop_if_diverged(done)
        self._throughput.restart()
        return cut_short

    def _log(self, done: int, extra: Row, throughput: Throughput | None = None) -> None:
        self._logged = done
        if self.ranks.leads:
            step = self.step
            grad_norm = step.grad_norm.item()
            readings = {
                "loss_scale": step.loss_scale.value.item(),
                "grad_norm": grad_norm if math.isfinite(grad_norm) else None,
                "effective_rank": effective_rank(step.latest_keys),
            }
            throughput = throughput or self._throughput.read()
            self.reporter.report(done, step.meters, throughput, readings | extra)
        # Only a regular row resets the meters, so that an extra row for a stop or for the monitor
        # changes no later row.
        if done % self.config.train.log_every == 0:
            self.step.meters.reset()

    def _stop_if_diverged(self, done: int) -> None:
        streak = int(self.step.loss_scale.bad_streak)
        if streak >= self.config.train.max_bad_steps:
            raise Diverged(
                f"The last {streak} steps, up to step {done}, gave non-finite values. They were "
                "skipped, so the weights and checkpoints are intact. Use --train.precision fp32, "
                "or start a new run with a lower optim.lr or with optim.warmup_epochs."
            )

    def _stop_collapsed(self, done: int) -> None:
        self.finish_saving()
        raise Diverged(self.ranks.on_leader(lambda: self._record_collapse(done)))

    def _record_collapse(self, done: int) -> str:
        """Record that the run has collapsed, and return the error message.

        Checkpoints after the last healthy one are renamed, so that the healthy one is the run's
        newest.
        """
        healthy, folder = self.history.healthy_step, RunFolder(self.config.out)
        if healthy is None:
            folder.unsaved.touch()
            left = "It had saved no healthy checkpoint."
        else:
            left = f"Its last healthy checkpoint is that of step {healthy}, in {folder.path}."
        set_aside(folder.checkpoints, -1 if healthy is None else healthy, ".collapsed")
        message = (
            f"The run has collapsed by step {done}: it no longer tells its images apart. {left} "
            "Start a new run with a lower optim.lr, or with optim.warmup_epochs. "
            "`mocofast data preview` shows whether the images are at fault."
        )
        self.run_log.add_warning(done, message, shown=False)
        return message

    def _weights_norm(self) -> float:
        return float(self.step.encoders["query"].weights.norm())

    def _at_epoch_multiple(self, done: int, epochs: int | None) -> bool:
        return epochs is not None and done % (epochs * self.phases.steps_per_epoch) == 0
