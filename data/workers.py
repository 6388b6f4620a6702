"""Ordered maps over worker processes and threads."""

import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from mocofast.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
ITEMS_PER_WORKER = 2  # How far each worker process runs ahead.


def available_cores() -> int:
    """This rank's share of the cores that the process may use."""
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def chunked(count: int, size: int) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))


class _Calls(Dataset[Any], Generic[T, R]):
    def __init__(self, function: Callable[[T], R]) -> None:
        self.function = function

    def __getitem__(self, item: T) -> R | UsageError:
        try:
            return self.function(item)
        except UsageError as error:
            return error  # Raised here, it would reach the user wrapped in a traceback.


def leave_signals_to_parent(_: int) -> None:
    # Schedulers and terminals signal every process, and the parent needs data until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def map_in_processes(
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Workers are forked, so they share the index, and return tensors through shared memory."""
    if not workers:
        yield from map(function, items)
        return
    results = iter(
        DataLoader(
            _Calls(function),
            batch_size=None,
            sampler=items,
            collate_fn=lambda result: result,
            num_workers=workers,
            prefetch_factor=ITEMS_PER_WORKER,
            worker_init_fn=leave_signals_to_parent,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
    )
    try:
        for result in results:
            if isinstance(result, UsageError):
                raise result
            yield result
    finally:
        del results  # Stops the workers now, even if a traceback keeps this frame alive.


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
