"""Turning the training loop's sums into logged rows of metrics, progress lines and warnings."""

import logging

from rich.progress import Progress

from mocofast.base.terminal import duration
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.metrics.gauges import peak_memory_gb, seconds_per_image_at_peak
from mocofast.engine.metrics.health import HealthCheck
from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.meters import Meters
from mocofast.engine.metrics.run_log import RunLog
from mocofast.engine.metrics.throughput import Throughput
from mocofast.engine.optim.schedule import learning_rate

log = logging.getLogger(__name__)


class MetricsReporter:
    def __init__(
        self,
        config: Config,
        run_log: RunLog,
        bar: Progress,
        *,
        steps_per_epoch: int,
        steps_done: int,
        ranks: Ranks,
    ) -> None:
        self._config, self._run_log, self._bar = config, run_log, bar
        self._steps_per_epoch = steps_per_epoch
        self._chance_loss = config.moco.method(config).chance_loss
        self._total_steps = config.train.total_steps(steps_per_epoch)
        self._task = bar.add_task("", total=self._total_steps, completed=steps_done)
        self._health = HealthCheck(config, self._total_steps, ranks.device.type == "cuda")
        self._ranks = ranks
        self._sizes = config.size_schedule(steps_per_epoch)
        self._seconds_per_image_at_peak = {
            size: seconds_per_image_at_peak(config.at_size(size), ranks.device)
            for size, _, _ in self._sizes.phases
        }

    def advance(self, done: int) -> None:
        later_steps = max(1, self._total_steps - done)
        self._bar.update(self._task, completed=done, slowdown=self._work_left(done) / later_steps)

    def _work_left(self, done: int) -> float:
        """Return the compute left after `done` steps, in units of the latest step's cost."""
        sizes = self._sizes
        return (sizes.total_cost - sizes.cost_until(done)) / sizes.phase_of(done - 1).cost

    def report_start(self, accuracy: float) -> None:
        """Log the kNN `accuracy` before training as step 0's row, with null training metrics."""
        row = dict.fromkeys(("loss", "top1", "spread", "lr", "images_per_s", "data_wait"))
        known = {"chance_loss": self._chance_loss, "skipped_steps": 0, "knn_top1": accuracy}
        self._run_log.add_metrics({"step": 0, "epoch": 0, **row, **known})
        log.info(f"step 0/{self._total_steps}  kNN accuracy {accuracy:.2f}%")

    def report_sample(self, row: Row) -> None:
        log.info(
            f"kNN accuracy on {row['images']:,} images at step {row['step']}: {row['top1']:.1f}%"
        )

    def report(self, step: int, meters: Meters, throughput: Throughput, readings: Row) -> None:
        """Log a row of metrics averaged since the previous row, and show progress and warnings.

        `step` counts from 1. `readings` are extra values that were measured at that step alone.
        """
        sums = meters.read()

        def mean(total: float) -> float | None:
            return total / sums.good_steps if sums.good_steps else None

        row: Row = {
            "step": step,
            "epoch": (step - 1) // self._steps_per_epoch + 1,
            "seconds": self._run_log.seconds,
            "image_size": self._sizes.phase_of(step - 1).size,
            "loss": mean(sums.loss),
            "chance_loss": self._chance_loss,
            **{name: mean(total) for name, total in meters.read_named().items()},
            "top1": mean(100 * sums.top1) if meters.has_top1 else None,
            "spread": mean(sums.spread),
            "lr": learning_rate(self._config, step - 1, self._steps_per_epoch),
            "images_per_s": throughput.steps_per_s * self._config.train.batch_size,
            "data_wait": throughput.data_wait,
            "skipped_steps": int(sums.skipped_steps),
            "peak_memory_gb": peak_memory_gb(self._ranks.device),
            **readings,
        }
        if at_peak := self._seconds_per_image_at_peak[row["image_size"]]:
            row["mfu"] = row["images_per_s"] / self._ranks.size * at_peak
        self._run_log.add_metrics(row)
        seconds_left = self._work_left(step) / throughput.steps_per_s
        self._show(row, seconds_left)
        for warning in self._health.review(row, self._run_log.monitored_start):
            self._run_log.add_warning(step, warning)

    def _show(self, row: Row, seconds_left: float) -> None:
        """Show a row's loss and speed in the progress bar, or in a log line if the bar is disabled.

        The text fits in 80 columns, even with figures as large as ImageNet's.
        """
        loss = "none" if row["loss"] is None else f"{row['loss']:.3f}"
        status = f"loss {loss}  {row['images_per_s']:,.0f} im/s  wait {row['data_wait']:.0%}"
        self._bar.update(self._task, description=status)
        place = f"step {row['step']}/{self._total_steps}  epoch {row['epoch']}"
        if self._bar.disable:
            log.info(f"{place}  {status}  {duration(seconds_left)} left")
        if "knn_top1" in row:
            log.info(f"{place}  kNN accuracy {row['knn_top1']:.2f}%")
