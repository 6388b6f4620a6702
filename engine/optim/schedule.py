"""Learning rates as functions of the step."""

import math

from mocofast.engine.config import Config


def decay(schedule: str, epoch: int, epochs: int) -> float:
    """The paper's schedules, which change once an epoch. Epochs count from 0."""
    if schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * epoch / epochs))
    drops = [percent for percent in (60, 80) if 100 * epoch >= percent * epochs]
    return 0.1 ** len(drops)


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    optim, train = config.optim, config.train
    peak = optim.lr * (train.batch_size / optim.base_batch_size if optim.scale_lr else 1)
    warmup = min(1, (step + 1) / max(1, optim.warmup_epochs * steps_per_epoch))
    return peak * warmup * decay(optim.schedule, step // steps_per_epoch, train.epochs)
