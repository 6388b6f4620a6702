"""Recovery from a killed loader worker or a storage outage, by restarting the loader."""

import logging
from collections.abc import Callable, Generator, Iterable
from itertools import tee
from typing import TypeVar

from mocofast.base import outages
from mocofast.base.errors import StorageAway
from mocofast.base.signals import ShouldStop
from mocofast.data.parallel.process_pool import WorkerKilled

log = logging.getLogger(__name__)
Step = TypeVar("Step")
Loaded = TypeVar("Loaded")

_KILLS_IN_A_ROW = 3


def restarting(
    load: Callable[[Iterable[Step]], Generator[Loaded, None, None]],
    steps: Iterable[Step],
    should_stop: ShouldStop | None,
) -> Generator[Loaded, None, None]:
    """Yield the results of `load(steps)`, restarting it after a killed worker or a storage outage.

    A restart begins at the first step that was not yet delivered, so no batch is lost or repeated.
    The error is raised after several kills in a row, or if the outage lasts too long.
    """
    undelivered, to_load = tee(steps)
    stream = load(to_load)

    def next_batch(kills: int = 0) -> Loaded | None:
        nonlocal undelivered, stream
        try:
            return next(stream, None)
        except (WorkerKilled, StorageAway) as failure:
            undelivered, to_load = tee(undelivered)
            stream = load(to_load)
            if isinstance(failure, StorageAway) or kills + 1 == _KILLS_IN_A_ROW:
                raise
        log.warning("A loader's worker process was killed. The workers start again.")
        return next_batch(kills + 1)

    try:
        while (loaded := outages.retrying(next_batch, outages.OUTAGE_S, should_stop)) is not None:
            next(undelivered)
            yield loaded
    finally:
        stream.close()
