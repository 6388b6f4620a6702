"""Fitting a run to `train.minutes`: finding the most steps that finish within that time budget."""

import time
from bisect import bisect_right
from dataclasses import asdict

from mocofast.base.errors import UsageError
from mocofast.base.terminal import duration
from mocofast.data.source import Source
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import OPTIONS, Config, flatten
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.fitting import values_for_length
from mocofast.engine.training.planning.pace import Pace

_MOST_STEPS = 10**10


def with_length(config: Config, epochs: float, steps_per_epoch: int) -> Config:
    """Return a resolved config with its length set to `epochs`, and its warm-up scaled to match.

    The epochs in which only the heads train are adjusted too. Either is left as it is if the user
    set it.
    """
    values = values_for_length(flatten(asdict(config)), epochs, steps_per_epoch)
    kept = config.named.keys() - {"train.epochs"}
    return config.derive({key: value for key, value in values.items() if key not in kept})


def fitted_to_budget(config: Config, source: Source, ranks: Ranks, started: float) -> Config:
    """Return a new run's config, with as many epochs as fit into `train.minutes`.

    A few real steps are timed to find that length. `started` is the `time.perf_counter` value at
    which the job began.
    """
    if earlier := ranks.on_leader(lambda: as_an_earlier_start_fitted_it(config, len(source))):
        return earlier
    pace = Pace.measure(config, source, ranks)
    return ranks.on_leader(lambda: longest_run(config, pace, time.perf_counter() - started))


def longest_run(config: Config, pace: Pace, spent: float) -> Config:
    """Return the config of the longest run that fits into `train.minutes` at this `pace`.

    `spent` seconds of that budget are already gone. Raise `UsageError` if not even one step fits.
    """
    minutes, steps_per_epoch = config.train.minutes or 0, pace.images // config.train.batch_size

    def with_steps(steps: int) -> Config:
        return with_length(config, steps / steps_per_epoch, steps_per_epoch)

    def seconds_with(steps: int) -> float:
        return spent + pace.seconds_of_run(with_steps(steps))

    if steps := bisect_right(range(1, _MOST_STEPS), 60 * minutes, key=seconds_with):
        return with_steps(steps)
    remedy = "Allow more time, or use a smaller network or data.image_size."
    if pace.teacher:
        remedy = (
            f"The teacher's pass takes {duration(pace.teacher)} of that. Allow more time, or use "
            "a smaller model.teacher_size."
        )
    raise UsageError(
        f"train.minutes is {minutes:g}, and a run of a single step would take "
        f"{duration(seconds_with(1))} here. {remedy}"
    )


def as_an_earlier_start_fitted_it(config: Config, images: int) -> Config | None:
    """Return the config with the length that an earlier start of this run chose, or else None.

    So a run that was stopped before its first checkpoint keeps its length, provided that its recipe
    and dataset are the same. `images` is the dataset's size.
    """
    if not config.out or (stored := RunFolder(config.out).stored_config()) is None:
        return None
    fitted = with_length(config, stored.train.epochs, images // config.train.batch_size)
    then, now = flatten(asdict(stored)), flatten(asdict(fitted))
    recipe = (key for key, spec in OPTIONS.items() if spec.metadata["recipe"])
    is_same_dataset = stored.stored()["data"]["path"] == config.stored()["data"]["path"]
    return fitted if is_same_dataset and all(then[key] == now[key] for key in recipe) else None
