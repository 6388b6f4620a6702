"""Timing on the device's own clock, and the ceilings that a roofline is drawn from."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from mocofast.engine.training.cuda_graph import captured

Work = Callable[[], object]


class _DeviceClock:
    """Seconds on the GPU's timeline. Summing short spans keeps their fp32 milliseconds exact."""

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
    """One for the process, since pytest-benchmark takes its timer by name and with no arguments."""
    return _DeviceClock() if torch.cuda.is_available() else time.perf_counter


def clock() -> float:
    """pytest-benchmark's timer. It waits for the work that is queued on the current stream."""
    return _chosen_clock()()


def seconds_per_call(work: Work, calls: int, warm_up: int = 1) -> float:
    for _ in range(warm_up):
        work()
    start = clock()
    for _ in range(calls):
        work()
    return (clock() - start) / calls


def as_graph(work: Work, device: torch.device) -> AbstractContextManager[Work]:
    return captured(work) if device.type == "cuda" else nullcontext(work)


def copies_past_cache(bytes_per_copy: float, device: torch.device) -> int:
    """How many sets of inputs to take in turn, so that none is still in the GPU's L2 cache."""
    if device.type != "cuda":
        return 1
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return max(4, min(256, int(3 * cache_bytes / bytes_per_copy) + 1))


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measured copy bandwidth in bytes/s, and matrix FLOP/s."""
    size, side = (1 << 30, 8192) if device.type == "cuda" else (1 << 26, 512)
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    copy = seconds_per_call(lambda: target.copy_(source), 10)
    product = seconds_per_call(lambda: matrix @ matrix, 10)
    return 2 * size / copy, 2 * side**3 / product
