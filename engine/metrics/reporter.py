"""What a run tells its owner as it goes: rows of metrics, progress and warnings."""

from datetime import timedelta

from rich.progress import Progress

from mocofast.engine.checkpoint.run_folder import Row, RunFolder
from mocofast.engine.config import Config
from mocofast.engine.console import console
from mocofast.engine.metrics.health import Health, chance_loss
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.training.step import METERS, TrainStep


class Journal:
    """Rank 0's. Reading the meters waits for the device, so it happens only at log steps."""

    def __init__(
        self, config: Config, folder: RunFolder, steps_per_epoch: int, bar: Progress, done: int
    ) -> None:
        self._config, self._folder, self._steps_per_epoch = config, folder, steps_per_epoch
        self._total, self._bar = steps_per_epoch * config.train.epochs, bar
        self._task = bar.add_task("", total=self._total, completed=done)
        self._health = Health(config, self._total)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def log(self, done: int, step: TrainStep, pace: tuple[float, float], extra: Row) -> None:
        sums = dict(zip(METERS, step.meters.tolist(), strict=True))
        good, (steps_per_s, data_wait) = sums["good_steps"], pace
        row = {
            "step": done,
            "epoch": (done - 1) // self._steps_per_epoch + 1,
            "loss": sums["loss"] / good if good else None,
            "chance_loss": chance_loss(self._config, step.mechanism.negatives),
            "top1": 100 * sums["top1"] / good if good else None,
            "spread": sums["spread"] / good if good else None,
            "lr": learning_rate(self._config, done - 1, self._steps_per_epoch),
            "images_per_s": steps_per_s * self._config.train.batch_size,
            "data_wait": data_wait,
            "skipped_steps": int(sums["skipped_steps"]),
            "loss_scale": step.loss_scale.value.item(),
            **extra,
        }
        self._folder.log(row)
        self._show(row, timedelta(seconds=round((self._total - done) / steps_per_s)))
        for warning in self._health.review(row, on_gpu=step.meters.is_cuda):
            self._folder.warn(done, warning)

    def _show(self, row: Row, left: timedelta) -> None:
        loss = "none" if row["loss"] is None else f"{row['loss']:.3f}"
        status = (
            f"loss {loss} (chance {row['chance_loss']:.2f})  "
            f"{row['images_per_s']:,.0f} images/s  data wait {row['data_wait']:.0%}"
        )
        self._bar.update(self._task, description=status)
        knn = f"  kNN {row['knn_top1']:.2f}%" if "knn_top1" in row else ""
        if self._bar.disable or knn:
            place = f"step {row['step']}/{self._total}  epoch {row['epoch']}"
            console.print(f"{place}  {status}  {left} left{knn}")
