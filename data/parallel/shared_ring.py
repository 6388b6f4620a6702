"""A ring of reusable shared-memory buffers, through which workers pass batches to their parent.

Receiving, mapping and freeing a new segment for each batch would cost the training process several
milliseconds, which can be as long as a training step on a GPU.
"""

import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray


def memory_file() -> int:
    """Create an anonymous in-memory file, and return its descriptor.

    This does the job of `os.memfd_create`, which conda's builds of Python lack.
    """
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mocofast", 0)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(file, False)
    return file


class SharedRing:
    """A ring of shared-memory buffers that worker processes write and their parent reads.

    Create it before the workers are forked. Item `n` overwrites item `n - slots`.
    """

    def __init__(self, slots: int) -> None:
        self._files = [memory_file() for _ in range(slots)]
        self._mapped = [np.empty(0, np.uint8)] * slots

    def write(self, number: int, data: NDArray[np.uint8]) -> None:
        """Write item `number` into its slot, which grows as needed. Worker processes call this."""
        with open(self._files[number % len(self._files)], "wb", closefd=False) as file:
            file.seek(0)
            file.write(data.data)

    def read(self, number: int, length: int) -> NDArray[np.uint8]:
        """Return the first `length` bytes of item `number`, with no copy. The parent calls it."""
        slot = number % len(self._files)
        if len(self._mapped[slot]) < length:
            self._mapped[slot] = np.frombuffer(mmap.mmap(self._files[slot], 0), np.uint8)
        return self._mapped[slot][:length]

    def close(self) -> None:
        for file in self._files:
            os.close(file)
