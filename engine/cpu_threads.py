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
# The largest share of its time that a thread may wait for a core on a machine that counts as calm.
_MOST_WAITING = 0.15


@contextmanager
def sharing_the_cores() -> Iterator[None]:
    """Adapt torch's CPU threads to a machine shared with other work, for the length of the block.

    The thread count is cut to the container's CPU quota, unless the user has set it. While other
    work competes for the cores, idle threads sleep instead of busy-waiting (spinning).
    """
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
    """Return whether the user chose torch's thread count, in the environment or in code.

    By default torch starts a thread for each physical core or for each logical one, so any other
    count is taken as the user's choice.
    """
    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return True
    logical, physical = os.sched_getaffinity(0), set()
    for cpu in logical:
        with suppress(OSError):
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            physical.add(siblings.read_text())
    return torch.get_num_threads() not in (len(logical), len(physical))


def _watch(finished: threading.Event) -> None:
    """Turn OpenMP's spinning off while cores are contended and on otherwise, until `finished`.

    Spinning starts turned off. It resumes after several calm checks in a row, because it is a few
    percent faster on a calm machine.
    """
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
        # If the operating system keeps no such statistics, it is safer to assume contention.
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
    """Make idle OpenMP threads sleep instead of busy-waiting, for the length of the block.

    GNU OpenMP reads its settings only once, when torch is imported, which is too early for us. But
    it also hardly spins whenever it manages more threads than there are cores (see GOMP_SPINCOUNT
    in its manual). So a helper thread starts a team of that size, which then sleeps.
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
