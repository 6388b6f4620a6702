"""Measuring training speed, and the share of time in which the device waited for data."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Throughput(NamedTuple):
    steps_per_s: float
    data_wait: float


class _HostEvent:
    """A timestamp on the CPU, with the interface of a CUDA event."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        """Do nothing, since work on the CPU is synchronous and there is nothing to wait for."""

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._at - self._at)


class ThroughputMeter:
    """Measures the steps per second, and the share of time that the device is idle between steps.

    On a GPU it uses CUDA events: the host runs ahead, so only the device's own clock can tell that
    the device waited for data.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        self._restarted = self._last_end = self._record_event()
        self._steps: list[tuple[Any, Any]] = []  # The events at each step's start and end.

    @contextmanager
    def step(self) -> Iterator[None]:
        start = self._record_event()
        yield
        previous_end, self._last_end = self._last_end, self._record_event()
        self._steps.append((start, self._last_end))
        # The host stays at most one step ahead, or queued batches would fill the GPU's memory.
        previous_end.synchronize()

    def read(self) -> Throughput:
        """Wait for the latest step to end, and return the throughput since the last `restart`."""
        self._last_end.synchronize()
        total_ms = self._restarted.elapsed_time(self._last_end)
        busy_ms = sum(start.elapsed_time(end) for start, end in self._steps)
        return Throughput(1000 * len(self._steps) / total_ms, max(0.0, 1 - busy_ms / total_ms))

    def _record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        return event
