"""Keeping torch's threads fast on a CPU that they share with other work.

Each operation on a CPU ends at a barrier, where OpenMP's threads spin for some milliseconds before
they sleep. If another process has taken one thread's core, the others spin on the very cores that
this thread could have moved to. A step has thousands of barriers, so it becomes many times slower.

Fewer threads would cure that, but the number of threads changes the last bits of a sum, and a run
would then depend on what else the machine was doing. So the threads stay, and stop spinning.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from mocofast.base.container import processor_quota
from mocofast.data.parallel.workers import available_cores

_SECONDS_BETWEEN_CHECKS, _CALM_CHECKS = 0.25, 8
_MOST_WAITING = 0.15  # The share of its time that a thread may wait for a core on a calm machine.


@contextmanager
def sharing_the_cores() -> Iterator[None]:
    """Fit the number of threads to the container, and stop their spinning while cores are short."""
    threads, finished = torch.get_num_threads(), threading.Event()
    with ExitStack() as stack:
        if processor_quota() < threads and not _user_has_set_the_count():
            torch.set_num_threads(available_cores())
            stack.callback(torch.set_num_threads, threads)
        if torch.get_num_threads() > 1:
            watcher = threading.Thread(target=_watch, args=[finished], daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(finished.set)
        yield


def _user_has_set_the_count() -> bool:
    """By default torch starts a thread for each physical core, or for each logical one."""
    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return True
    logical, physical = os.sched_getaffinity(0), set()
    for cpu in logical:
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            physical.add(siblings.read_text())
    return torch.get_num_threads() not in (len(logical), len(physical))


def _watch(finished: threading.Event) -> None:
    """Spinning is a few percent faster on a calm machine, so it resumes there."""
    checks = _are_cores_short(finished)
    while not finished.is_set():
        with _without_spinning():
            calm = 0
            while calm < _CALM_CHECKS and not finished.is_set():
                calm = 0 if next(checks) else calm + 1
        while not (finished.is_set() or next(checks)):
            pass


def _are_cores_short(finished: threading.Event) -> Iterator[bool]:
    """Yield after each pause whether some thread of this process has waited long for a core."""
    before = _seconds_waited()
    while True:
        start = time.monotonic()
        finished.wait(_SECONDS_BETWEEN_CHECKS)
        now = _seconds_waited()
        # A kernel that keeps no such figures counts as short of cores, which is the safe side.
        longest = max((now[each] - before.get(each, 0) for each in now), default=float("inf"))
        yield longest > _MOST_WAITING * (time.monotonic() - start)
        before = now


def _seconds_waited() -> dict[str, float]:
    """Return for each thread how long it has been ready to run without a core."""
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            waited[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited


@contextmanager
def _without_spinning() -> Iterator[None]:
    """GNU OpenMP reads its settings only once, when torch is imported, which is too early for us.

    But it also hardly spins whenever it manages more threads than there are cores (see
    GOMP_SPINCOUNT in its manual). So a thread starts a team of that size, which then sleeps.
    """
    leave = threading.Event()

    def hold_an_idle_team() -> None:
        process = ctypes.CDLL(None)
        # torch loads its OpenMP for the whole process. `getpid` is the team's harmless task.
        process.GOMP_parallel(process.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
        leave.wait()  # The team ends with this thread.

    holder = threading.Thread(target=hold_an_idle_team, daemon=True)
    holder.start()
    try:
        yield
    finally:
        leave.set()
        holder.join()
