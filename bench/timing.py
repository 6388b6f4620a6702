"""Timing work on a GPU or a CPU, and measuring the peak bandwidth and FLOP/s for a roofline."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path

import torch

from mocofast.engine.training.cuda_graph import captured

Work = Callable[[], object]


class _DeviceClock:
    """A clock that returns elapsed seconds on the GPU's timeline, measured with CUDA events.

    Events report milliseconds in fp32, which is imprecise over a long span. So the clock adds up
    the short spans between its readings.
    """

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, self._now()

    @staticmethod
    def _now() -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return event

    def __call__(self) -> float:
        before, self._last = self._last, self._now()
        self._seconds += before.elapsed_time(self._last) / 1000
        return self._seconds


@cache
def _chosen_clock() -> Callable[[], float]:
    """Return the process's clock: the GPU's if there is one, and otherwise `time.perf_counter`.

    The clock is global because pytest-benchmark imports its timer by name and passes no arguments.
    """
    return _DeviceClock() if torch.cuda.is_available() else time.perf_counter


def clock() -> float:
    """Return the time in seconds, after waiting for any work queued on the current CUDA stream.

    pytest-benchmark uses this function as its timer.
    """
    return _chosen_clock()()


def seconds_per_call(work: Work, calls: int, warm_up: int = 1) -> float:
    for _ in range(warm_up):
        work()
    start = clock()
    for _ in range(calls):
        work()
    return (clock() - start) / calls


def timed_in_turn(
    works: Sequence[Work], rounds: int, device: torch.device, cold_cache: bool
) -> list[list[float]]:
    """Time each callable once per round, and return the seconds as `[callable][round]`.

    The order rotates, so each round starts with the next callable. `cold_cache` flushes the
    processor's cache before each call.
    """
    spans: list[list[Callable[[], float]]] = [[] for _ in works]
    for first in range(rounds):
        for turn in range(len(works)):
            number = (first + turn) % len(works)
            if cold_cache:
                flush_cache(device)
            spans[number].append(_span(works[number], device))
    return [[seconds() for seconds in of_work] for of_work in spans]


def _span(work: Work, device: torch.device) -> Callable[[], float]:
    """Run `work` once, and return a function that gives the seconds that it took.

    On a GPU, nothing waits until that function is called. So the work can be queued while the cache
    flush before it is still running.
    """
    if device.type != "cuda":
        seconds = seconds_per_call(work, calls=1, warm_up=0)
        return lambda: seconds
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()

    def read() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return read


def median_and_iqr(seconds: Sequence[float]) -> tuple[float, float]:
    """Return the median and the interquartile range of `seconds`, both in milliseconds."""
    first_quartile, median, third_quartile = statistics.quantiles(seconds, method="inclusive")
    return 1000 * median, 1000 * (third_quartile - first_quartile)


def flush_cache(device: torch.device) -> None:
    """Evict the GPU's L2 cache or the CPU's caches, by updating a buffer that is twice as large."""
    _larger_than_the_cache(device).add_(1)


@cache
def _larger_than_the_cache(device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        size = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        levels = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        kilobytes = (int(level.read_text().strip().removesuffix("K")) for level in levels)
        size = 1024 * max(kilobytes, default=1 << 15)
    return torch.zeros(2 * size, dtype=torch.uint8, device=device)


def as_graph(work: Work, device: torch.device) -> AbstractContextManager[Work]:
    """Return a context that yields `work` as a CUDA graph's replay on a GPU, or else unchanged."""
    return captured(work) if device.type == "cuda" else nullcontext(work)


def copies_past_cache(bytes_per_copy: float, device: torch.device) -> int:
    """Return how many sets of inputs to cycle through, so that none stays in the GPU's L2 cache.

    On a CPU, return 1.
    """
    if device.type != "cuda":
        return 1
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return max(4, min(256, int(3 * cache_bytes / bytes_per_copy) + 1))


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measure the device's best memory bandwidth in bytes/s, and its best matrix-product FLOP/s."""
    size, side = (1 << 30, 8192) if device.type == "cuda" else (1 << 26, 512)
    source, target = torch.zeros(2, size // 4, device=device)
    # A CPU also reads the memory that a copy overwrites, so there an in-place update shows a higher
    # bandwidth than a copy. The keys count each operation's passes over memory.
    streams = {2: partial(target.copy_, source), 3: partial(target.add_, source)}
    bandwidth = max(passes * size / _best(work) for passes, work in streams.items())
    # A device with no instructions for the dtype is faster in fp32.
    matrices = (torch.randn(side, side, dtype=d, device=device) for d in {dtype, torch.float32})
    return bandwidth, 2 * side**3 / min(_best(partial(torch.mm, each, each)) for each in matrices)


def _best(work: Work) -> float:
    return min(seconds_per_call(work, calls=3) for _ in range(3))
