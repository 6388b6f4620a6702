"""Shared memory that worker processes fill in turn, and that is used again and again.

To receive, map and free a new segment for each batch costs the training process several
milliseconds, which is as long as a GPU's step can be.
"""

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray


def memory_file() -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mocofast", 0)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(file, False)
    return file


class SharedRing:
    """Make it before the workers are forked. Item `n` overwrites item `n - slots`."""

    def __init__(self, slots: int) -> None:
        self._files = [memory_file() for _ in range(slots)]
        self._mapped = [np.empty(0, np.uint8)] * slots

    def write(self, number: int, data: NDArray[np.uint8]) -> None:
        """In a worker. The slot grows as needed."""
        with open(self._files[number % len(self._files)], "wb", closefd=False) as file:
            file.seek(0)
            file.write(data.data)

    def read(self, number: int, length: int) -> NDArray[np.uint8]:
        """In the parent, with no copy."""
        slot = number % len(self._files)
        if len(self._mapped[slot]) < length:
            self._mapped[slot] = np.frombuffer(mmap.mmap(self._files[slot], 0), np.uint8)
        return self._mapped[slot][:length]

    def close(self) -> None:
        for file in self._files:
            os.close(file)
