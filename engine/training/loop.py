"""The training loop: what happens between two steps, on all ranks in lockstep."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import NamedTuple

from mocofast.data.loader import Loader
from mocofast.data.profiler_range import profiler_range
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sources.unusable import Unusable, UnusableTally
from mocofast.engine.checkpoint.files import CheckpointWriter
from mocofast.engine.checkpoint.resume import describe_dataset
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import Batch, BatchMaker
from mocofast.engine.metrics.reporter import MetricsReporter
from mocofast.engine.metrics.run_log import RunLog
from mocofast.engine.metrics.throughput import ThroughputMeter
from mocofast.engine.training.interrupts import stop_watching, watch_for_hang
from mocofast.engine.training.monitor import KnnMonitor
from mocofast.engine.training.step import TrainStep
from mocofast.errors import TrainingError


class _Status(NamedTuple):
    """What one rank knows and the others must learn."""

    signalled: bool
    new_unusable: list[Unusable]
    write_failure: TrainingError | None


@dataclass(kw_only=True)
class Loop:
    config: Config
    ranks: Ranks
    sampler: Sampler
    loader: Loader
    make_batch: BatchMaker
    step: TrainStep
    run_step: Callable[[Batch], None]  # `step` itself, or its CUDA graph
    run_log: RunLog
    reporter: MetricsReporter
    monitor: KnnMonitor | None
    writer: CheckpointWriter
    signals: list[int]  # The stop signals that this process has received so far.

    def __post_init__(self) -> None:
        self._unusable = UnusableTally(self.loader.index, self.config.data.max_unusable)
        self._throughput = ThroughputMeter(self.ranks.device)

    def run(self, done: int, last: int) -> int:
        """Train until step `last`, or until a rank is signalled. Returns the steps done."""
        try:
            with closing(self.loader.stream(self.sampler.plan, range(done, last))) as views:
                watch_for_hang(self.config.train.timeout_s)
                for batch, unusable in self.make_batch.stream(views, first=done):
                    with self._throughput.step(), profiler_range("step"):
                        self.run_step(batch)
                    done += 1
                    signalled = self._sync_status(unusable)
                    stopping = signalled or done == last
                    self._log_if_due(done, stopping)
                    self._save_if_due(done, stopping)
                    if stopping:
                        break
                    watch_for_hang(self.config.train.timeout_s)
                self.finish_saving()
        finally:
            stop_watching()
        return done

    def save(self, done: int, milestone: bool = False) -> None:
        if self.ranks.leads:
            content = {
                "step": done,
                "config": asdict(self.config),
                "dataset": describe_dataset(self.loader.index),
                "tensors": self.step.snapshot(),
            }
            self.writer.save(content, milestone)

    def finish_saving(self) -> None:
        """No rank leaves before the checkpoint is on disk, or a launcher would kill the writer."""
        self._sync_status([], wait_for_disk=True)

    def _sync_status(self, unusable: list[Unusable], wait_for_disk: bool = False) -> bool:
        """So that all ranks stop, or fail, at the same step. Returns whether any was signalled."""
        own = _Status(
            signalled=bool(self.signals),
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

    def _log_if_due(self, done: int, stopping: bool) -> None:
        train = self.config.train
        self.reporter.advance()
        scheduled = done % train.log_every == 0
        monitored = self.monitor is not None and (
            self._at_epoch_multiple(done, self.config.monitor.every)
            or self._at_epoch_multiple(done, train.epochs)
        )
        if not (scheduled or monitored or stopping):
            return

        throughput, extra = self._throughput.read(), {}
        if self.monitor and monitored:
            stop_watching()  # It may rightly take longer than any step.
            extra["knn_top1"] = self.monitor.measure(self.step)
        if self.ranks.leads:
            sums, loss_scale = self.step.meters.read(), self.step.loss_scale.value.item()
            self.reporter.report(done, sums, throughput, loss_scale, extra)
        self._stop_if_diverged(done)
        # The other rows leave the sums alone, so that a stop or the monitor changes no later row.
        if scheduled:
            self.step.meters.reset()
        self._throughput.restart()

    def _stop_if_diverged(self, done: int) -> None:
        streak = int(self.step.loss_scale.bad_streak)
        if streak >= self.config.train.max_bad_steps:
            raise TrainingError(
                f"The last {streak} steps, up to step {done}, gave non-finite values. None reached "
                "the weights or a checkpoint. Use --train.precision fp32, or start a new run with "
                "a lower optim.lr or with optim.warmup_epochs."
            )

    def _save_if_due(self, done: int, stopping: bool) -> None:
        milestone = self._at_epoch_multiple(done, self.config.train.milestone_every)
        if stopping or milestone or done % self.config.train.checkpoint_every == 0:
            self.save(done, milestone)

    def _at_epoch_multiple(self, done: int, epochs: int | None) -> bool:
        return epochs is not None and done % (epochs * self.sampler.steps_per_epoch) == 0
