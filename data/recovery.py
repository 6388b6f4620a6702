"""Going on after a killed worker or a storage outage. A loader simply starts again."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import tee
from typing import TypeVar

from mocofast.data.index.index import Index
from mocofast.data.parallel.process_pool import WorkerKilled
from mocofast.data.source import is_reachable
from mocofast.errors import StorageAway
from mocofast.files import wait_for_storage
from mocofast.signals import ShouldStop

log = logging.getLogger(__name__)
Step = TypeVar("Step")
Loaded = TypeVar("Loaded")

_KILLS_IN_A_ROW = 3


def restarting(
    load: Callable[[Iterable[Step]], Generator[Loaded, None, None]],
    steps: Iterable[Step],
    index: Index,
    should_stop: ShouldStop | None,
) -> Generator[Loaded, None, None]:
    """What `load(steps)` would yield if nothing went wrong."""
    undelivered: Iterator[Step] = iter(steps)
    kills = 0
    while True:
        undelivered, to_load = tee(undelivered)
        try:
            with closing(load(to_load)) as stream:
                for loaded in stream:
                    next(undelivered)
                    kills = 0
                    yield loaded
            return
        except WorkerKilled:
            kills += 1
            if kills == _KILLS_IN_A_ROW:
                raise
            log.warning("A loader's worker process was killed. The workers start again.")
        except StorageAway as outage:
            wait_for_storage(str(outage), partial(is_reachable, index), should_stop)
