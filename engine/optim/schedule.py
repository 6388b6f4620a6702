"""The learning rates and the key encoder's momentum, as functions of the step."""

import math
from typing import NamedTuple

from mocofast.engine.config import Config


class Rates(NamedTuple):
    lr: float
    backbone_lr: float
    key_rate: float  # 1 - m, where m is the key encoder's momentum.
    predictor_lr: float  # The peak learning rate, used only with `optim.constant_predictor_lr`.


def rates(config: Config, step: int, steps_per_epoch: int) -> Rates:
    optim, lr = config.optim, learning_rate(config, step, steps_per_epoch)
    backbone_trains = step >= round(optim.head_only_epochs * steps_per_epoch)
    key_rate = 1 - config.moco.momentum
    if config.moco.momentum_schedule == "cosine":
        sizes = config.size_schedule(steps_per_epoch)
        # The paper updates the key encoder at the start of a step. We do so at the end of the step
        # before, so the schedule is read at `step + 1`.
        key_rate *= _half_cosine(sizes.cost_until(step + 1) / sizes.total_cost)
    backbone_lr = lr * optim.backbone_lr_scale if backbone_trains else 0.0
    return Rates(lr, backbone_lr, key_rate, _peak(config))


def _peak(config: Config) -> float:
    optim = config.optim
    return optim.lr * (config.train.batch_size / optim.base_batch_size if optim.scale_lr else 1)


def _half_cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def decay(schedule: str, epoch: int, epochs: float) -> float:
    """Return the factor on the learning rate in `epoch`, under the schedules of MoCo v1 and v2.

    "cosine" is a half cosine. Otherwise the factor drops tenfold at 60% and at 80% of the epochs.
    Epochs count from 0.
    """
    if schedule == "cosine":
        return _half_cosine(epoch / epochs)
    drops = [percent for percent in (60, 80) if 100 * epoch >= percent * epochs]
    return 0.1 ** len(drops)


def learning_rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`, which counts from 0, including any warm-up.

    The decay follows the share of the run's compute that has been spent. At a constant resolution,
    that is the share of its steps.
    """
    optim, epochs, peak = config.optim, config.train.epochs, _peak(config)
    sizes = config.size_schedule(steps_per_epoch)
    warmup_steps = round(optim.warmup_epochs * steps_per_epoch)
    if optim.schedule in ("cosine", "steps"):
        warmup = min(1, (step + 1) / max(1, warmup_steps))
        epoch = int(epochs * sizes.cost_until(step) // sizes.total_cost)
        return peak * warmup * decay(optim.schedule, epoch, epochs)
    # Fast-MoCo reaches the peak at the warm-up's last step, and 0 at the run's last step.
    if optim.schedule == "fast_moco":
        if step < warmup_steps:
            return peak * (1 + 3 * step / max(1, warmup_steps - 1)) / 4
        step += 1
    elif step < warmup_steps:
        return peak * step / warmup_steps
    warmup_cost = sizes.cost_until(warmup_steps)
    later_cost = sizes.total_cost - warmup_cost
    return peak * _half_cosine((sizes.cost_until(step) - warmup_cost) / max(1, later_cost))
