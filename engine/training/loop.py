"""The training loop: what happens between two steps, on all ranks in lockstep."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass

from mocofast.data.loader import Loader
from mocofast.data.profiler_range import profiler_range
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sources.unusable import Unusable, UnusableTally
from mocofast.engine.checkpoint.files import CheckpointWriter
from mocofast.engine.checkpoint.resume import identify
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import Batch, BatchMaker
from mocofast.engine.metrics.reporter import Journal
from mocofast.engine.metrics.throughput import Pace
from mocofast.engine.training.interrupts import stop_watching, watch_for_hang
from mocofast.engine.training.monitor import KnnMonitor
from mocofast.engine.training.step import TrainStep
from mocofast.errors import TrainingError


@dataclass(kw_only=True)
class Loop:
    config: Config
    ranks: Ranks
    folder: RunFolder
    sampler: Sampler
    loader: Loader
    step: TrainStep
    run_step: Callable[[Batch], None]  # `step` itself, or its CUDA graph
    journal: Journal
    monitor: KnnMonitor | None
    writer: CheckpointWriter
    signals: list[int]

    def __post_init__(self) -> None:
        self._tally = UnusableTally(self.loader.backend.index, self.config.data.max_unusable)
        self._pace = Pace(self.ranks.device)

    def run(self, done: int, last: int) -> int:
        """Train until step `last`, or until a rank is signalled. Returns the steps done."""
        make_batches = BatchMaker(self.config, self.ranks, self.sampler.steps_per_epoch)
        try:
            with closing(self.loader.stream(self.sampler.plan, range(done, last))) as views:
                watch_for_hang(self.config.train.timeout_s)
                for batch, unusable in make_batches.stream(views, first=done):
                    with self._pace.step(), profiler_range("step"):
                        self.run_step(batch)
                    done += 1
                    stopping = self._confer(unusable) or done == last
                    self._log(done, stopping)
                    self._save_if_due(done, stopping)
                    if stopping:
                        break
                    watch_for_hang(self.config.train.timeout_s)
                self.finish_saving()
        finally:
            stop_watching()
        return done

    def _confer(self, unusable: list[Unusable], wait_for_disk: bool = False) -> bool:
        """Share each rank's news, so that all stop or fail at the same step. True means stop."""
        news = bool(self.signals), self._tally.unseen(unusable), self.writer.failure(wait_for_disk)
        if not self.ranks.any(any(news)):
            return False
        signalled, found, failures = zip(*self.ranks.gather_objects(news), strict=True)
        new = self._tally.add(each for from_rank in found for each in from_rank)
        if self.ranks.leads:
            self.folder.list_unusable(new)
        self._tally.refuse_too_many()
        if failures[0]:
            raise failures[0]
        return any(signalled)

    def _at_epoch_multiple(self, done: int, epochs: int | None) -> bool:
        return epochs is not None and done % (epochs * self.sampler.steps_per_epoch) == 0

    def _log(self, done: int, stopping: bool) -> None:
        train = self.config.train
        self.journal.advance()
        regular = done % train.log_every == 0
        monitored = self.monitor is not None and (
            self._at_epoch_multiple(done, self.config.monitor.every)
            or self._at_epoch_multiple(done, train.epochs)
        )
        if not (regular or monitored or stopping):
            return
        pace, extra = self._pace.read(), {}
        if self.monitor and monitored:
            stop_watching()
            extra["knn_top1"] = self.monitor.measure(self.step)
        if self.ranks.leads:
            self.journal.log(done, self.step, pace, extra)
        if (streak := int(self.step.loss_scale.bad_streak)) >= train.max_bad_steps:
            raise TrainingError(
                f"The last {streak} steps, up to step {done}, gave non-finite values. None reached "
                "the weights or a checkpoint. Use --train.precision fp32, or start a new run with "
                "a lower optim.lr or with optim.warmup_epochs."
            )
        # Only regular rows close a window, so stops and the monitor change no later row.
        if regular:
            self.step.meters.zero_()
        self._pace.restart()

    def _save_if_due(self, done: int, stopping: bool) -> None:
        milestone = self._at_epoch_multiple(done, self.config.train.milestone_every)
        if stopping or milestone or done % self.config.train.checkpoint_every == 0:
            self.save(done, milestone)

    def save(self, done: int, milestone: bool = False) -> None:
        if self.ranks.leads:
            content = {
                "step": done,
                "config": asdict(self.config),
                "dataset": identify(self.loader.backend.index),
                "tensors": self.step.snapshot(),
            }
            self.writer.save(content, milestone)

    def finish_saving(self) -> None:
        """No rank leaves before the checkpoint is on disk, or a launcher would kill the writer."""
        self._confer([], wait_for_disk=True)
