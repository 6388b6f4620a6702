"""Throughput, and the share of time in which the device had no step to run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch


class _HostEvent:
    """A moment on the host, with the interface of a CUDA event."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        """The host has always caught up with itself."""

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._at - self._at)


class Pace:
    """On a GPU the host runs ahead, so only the device's own clock can tell that it starved."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        self._marks: list[Any] = []
        self._mark()

    def _mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent())
        self._marks[-1].record()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._mark()
        yield
        self._mark()
        # Stay one step ahead and no more, or queued batches would fill the GPU's memory.
        self._marks[-3].synchronize()

    def read(self) -> tuple[float, float]:
        """Steps per second and the idle share since the last restart."""
        self._marks[-1].synchronize()
        spans = [before.elapsed_time(after) for before, after in pairwise(self._marks)]
        idle, busy = spans[0::2], spans[1::2]
        return 1000 * len(busy) / sum(spans), sum(idle) / sum(spans)
