"""The learning rates and the key encoder's momentum, as functions of the step."""

import math
from typing import NamedTuple

from mocofast.engine.config import Config


class Rates(NamedTuple):
    lr: float
    backbone_lr: float
    key_rate: float  # 1 - m


def rates(config: Config, step: int, steps_per_epoch: int) -> Rates:
    optim, lr = config.optim, learning_rate(config, step, steps_per_epoch)
    backbone_trains = step >= optim.head_only_epochs * steps_per_epoch
    key_rate = 1 - config.moco.momentum
    if config.moco.momentum_schedule == "cosine":
        # The paper moves the key encoder as a step starts. We do so as the one before it ends.
        key_rate *= _half_cosine((step + 1) / (config.train.epochs * steps_per_epoch))
    return Rates(lr, lr * optim.backbone_lr_scale if backbone_trains else 0.0, key_rate)


def _half_cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def decay(schedule: str, epoch: int, epochs: int) -> float:
    """The schedules of v1 and v2, which change once an epoch. Epochs count from 0."""
    if schedule == "cosine":
        return _half_cosine(epoch / epochs)
    drops = [percent for percent in (60, 80) if 100 * epoch >= percent * epochs]
    return 0.1 ** len(drops)


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    optim, train = config.optim, config.train
    peak = optim.lr * (train.batch_size / optim.base_batch_size if optim.scale_lr else 1)
    warmup_steps = optim.warmup_epochs * steps_per_epoch
    if optim.schedule != "cosine_by_step":
        warmup = min(1, (step + 1) / max(1, warmup_steps))
        return peak * warmup * decay(optim.schedule, step // steps_per_epoch, train.epochs)
    if step < warmup_steps:
        return peak * step / warmup_steps
    later_steps = train.epochs * steps_per_epoch - warmup_steps
    return peak * _half_cosine((step - warmup_steps) / max(1, later_steps))
