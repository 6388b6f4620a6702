"""Warnings, each with its remedy, from the config and from the logged metrics."""

import math
from collections.abc import Iterator

from mocofast.engine.config import Config
from mocofast.engine.metrics.collapse import NO_SPREAD, is_stuck
from mocofast.engine.metrics.json_lines import Row

_LEAKING_TOP1 = 99.0
_STARVED_SHARE = 0.2


def config_warnings(config: Config, samples: int) -> Iterator[str]:
    """Yield warnings about settings that would harm training on a dataset of `samples` images.

    Such values come from the user or from a stored run. A preset's own values would have been
    adjusted to fit.
    """
    moco, optim, batch = config.moco, config.optim, config.train.batch_size
    if moco.stores_negatives and moco.queue_size > samples:
        yield (
            f"moco.queue_size ({moco.queue_size}) exceeds the {samples} images, so an image's own "
            "old keys become its negatives. In a new run, leave it out, and it follows the dataset."
        )
    if optim.head_only_epochs >= config.train.epochs:
        yield "The backbone never trains, since optim.head_only_epochs spans the whole run."
    if config.train.minutes and optim.warmup_epochs >= config.train.epochs:
        yield f"The warm-up never ends, since the run has only {config.train.epochs:.3g} epochs."
    if moco.shuffles and moco.bn_group_size == batch:
        yield "With a single BN group, shuffle-BN does nothing. Lower moco.bn_group_size."


class HealthCheck:
    """Checks each row of metrics for signs of trouble, and gives each kind of warning only once."""

    def __init__(self, config: Config, total_steps: int, on_gpu: bool) -> None:
        self._config, self._on_gpu = config, on_gpu
        # Until the random keys have left the queue, the task is trivially easy.
        stored_keys = config.moco.queue_size if config.moco.stores_negatives else 0
        self._queue_full_at = 2 * stored_keys // config.train.batch_size
        self._should_learn_by = max(self._queue_full_at, total_steps // 10, 200)
        self._rows = 0
        self._given: set[str] = set()

    def review(self, row: Row, first_accuracy: float | None = None) -> list[str]:
        self._rows += 1
        findings = self._findings(row, first_accuracy)
        new = {kind: text for kind, text in findings if kind not in self._given}
        self._given |= new.keys()
        return list(new.values())

    def _findings(self, row: Row, first_accuracy: float | None) -> Iterator[tuple[str, str]]:
        method, init = self._config.moco.method, self._config.model.init
        if init and first_accuracy and row.get("knn_top1", math.inf) < first_accuracy:
            yield "worse", (
                f"kNN accuracy is {row['knn_top1']:.2f}%, below the {first_accuracy:.2f}% of "
                f"{init} itself. Use --preset adapt, or lower optim.backbone_lr_scale."
            )  # fmt: skip
        if row["skipped_steps"] and row["loss_scale"] == 1:
            yield "skipped", (
                f"{row['skipped_steps']} steps gave non-finite values and were skipped. "
                "If that goes on, lower optim.lr or use --train.precision bf16 or fp32."
            )  # fmt: skip
        # The first row is skipped, because its wait includes the loader's start-up.
        if self._on_gpu and self._rows > 1 and row["data_wait"] > _STARVED_SHARE:
            yield "starved", (
                f"The GPU waits for data {row['data_wait']:.0%} of the time. "
                "`mocofast profile` with the same options names the slow stage."
            )  # fmt: skip
        if row["loss"] is None:
            return
        # A healthy run also starts near chance, with its queries bunched together. A memory bank's
        # keys are an epoch old, which keeps the loss above chance for several epochs.
        chance = None if method.negatives == "bank" else row["chance_loss"]
        stuck = is_stuck(row["loss"], row["spread"], chance)
        if row["spread"] < NO_SPREAD or (stuck and row["step"] > self._should_learn_by):
            at_chance = f", where chance is {row['chance_loss']:.2f}" if row["chance_loss"] else ""
            yield "collapse", (
                f"Possible collapse: the queries' spread is {row['spread']:.1e} and the loss "
                f"{row['loss']:.2f}{at_chance}. Look at the images "
                "with `mocofast data preview`, lower optim.lr, or raise moco.momentum."
            )  # fmt: skip
        # With a momentum encoder and only the batch as negatives, a good model does tell an image
        # from the rest of a small batch, so a high accuracy is no sign of a leak.
        is_easy = method.negatives == "batch" and method.keys_from == "momentum encoder"
        if not is_easy and row["step"] > self._queue_full_at and (row["top1"] or 0) > _LEAKING_TOP1:
            yield "leak", (
                f"Pretext accuracy is {row['top1']:.1f}%, the signature of a leak through "
                "BatchNorm. Keep moco.shuffle_bn true, with at least two BN groups in a batch."
            )  # fmt: skip
