"""Helpers for parallel work: counting the available cores, and an ordered map over threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from mocofast.base.container import processor_quota

T = TypeVar("T")
R = TypeVar("R")


def available_cores() -> int:
    """Return the number of CPU cores for this rank: its share of those that the process may use.

    The process's CPU affinity and any container's quota both limit the count.
    """
    cores = round(min(len(os.sched_getaffinity(0)), processor_quota()))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def chunked(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    with ThreadPoolExecutor(threads) as pool:
        yield from in_order(pool, function, items, ahead=threads)


def in_order(
    pool: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
