"""Putting the OS page cache into the state that a long run would see, before each timed trial.

Otherwise a trial's speed would depend on which files the previous trial had read.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import torch

from mocofast.base.urls import is_url
from mocofast.data.cache.room import memory_of
from mocofast.data.index.index import Index
from mocofast.data.sampling.sampler import Plan

State = Literal["warm", "cold", "remote"]

_SHARE_OF_MEMORY = 0.5
DESCRIPTIONS: dict[State, str] = {
    "warm": "The files fit in the system's page cache, so reading is timed from that cache.",
    "cold": "The dataset outgrows the page cache, so each trial's files were evicted first.",
    "remote": "The dataset is remote, so each trial reads images of its own, as in a first epoch.",
}


class PageCache:
    """A helper that warms or evicts a dataset's files in the OS page cache before each trial.

    `state` is "warm" if the dataset fits in half of the memory, "cold" if it does not, and "remote"
    if it is behind a URL.
    """

    def __init__(self, index: Index, bytes_an_image: float) -> None:
        self._index, self._read = index, set[int]()
        fits = len(index) * bytes_an_image < _SHARE_OF_MEMORY * memory_of(torch.device("cpu"))
        self.state: State = "remote" if is_url(index.file_of(0)) else "warm" if fits else "cold"

    def prepare(self, plans: Iterable[Plan]) -> None:
        """Read the plans' images if the state is "warm", or evict their files if it is "cold"."""
        samples = {sample for plan in plans for sample in plan.ids.tolist()}
        if self.state == "warm":
            for _ in self._index.read_all(sorted(samples - self._read)):
                pass
            self._read |= samples
        elif self.state == "cold":
            for file in set(map(self._index.file_of, samples)):
                _evict(file)


def _evict(file: str) -> None:
    with suppress(OSError):  # The loader reports a file that is missing.
        number = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.posix_fadvise(number, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(number)
