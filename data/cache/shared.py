"""A shared-memory cache of decoded images, which all workers and ranks of a node fill and read."""

import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch

from mocofast.data.cache.room import is_memory_short
from mocofast.data.decode import Pixels
from mocofast.data.parallel.shared_ring import memory_file
from mocofast.data.randomness import Ints

_TOKEN, _USED, _IS_CLOSED, _HEADER_LENGTH = range(4)
_BYTES_BETWEEN_CHECKS = 16 << 20  # Free memory is checked each time this many bytes are added.
TABLE_BYTES_AN_IMAGE = 3 * 8


class Address(NamedTuple):
    """The details that another process on the same node needs to open the shared image cache."""

    path: str
    token: int
    images: int
    capacity: int


class SharedImages:
    """An append-only cache of decoded images, shared between the processes of one node.

    No image is ever removed, so the pixels of one that was found can be read without a lock.

    The memory is an anonymous file: a header, a table with each image's offset, height and width,
    and the pixels. Only the parts that were written take up memory, and it is freed when the last
    process that uses it ends. Workers that are forked later share it, so it survives their
    restarts.
    """

    def __init__(self, file: int, images: int, capacity: int) -> None:
        weakref.finalize(self, os.close, file)
        self._file, self.capacity = file, capacity
        self._pixels_start = _pixels_start(images)
        memory = np.frombuffer(mmap.mmap(file, self._pixels_start + capacity), np.uint8)
        numbers = memory[: self._pixels_start].view(np.int64)
        self._header, self._table = (
            numbers[:_HEADER_LENGTH],
            numbers[_HEADER_LENGTH:].reshape(-1, 3),
        )
        self.pixels = torch.from_numpy(memory[self._pixels_start :])

    @classmethod
    def create(cls, images: int, capacity: int) -> Self:
        """Create an empty cache for a dataset of `images` samples and `capacity` pixel bytes."""
        with open(memory_file(), "wb") as file:
            file.truncate(_pixels_start(images) + capacity)
            cache = cls(os.dup(file.fileno()), images, capacity)
        cache._header[_TOKEN] = secrets.randbits(63)
        return cache

    @property
    def address(self) -> Address:
        path = f"/proc/{os.getpid()}/fd/{self._file}"
        return Address(path, int(self._header[_TOKEN]), len(self._table), self.capacity)

    @classmethod
    def open(cls, address: Address) -> Self:
        """Attach to another process's cache. Raise OSError if the address does not lead to it."""
        with open(address.path, "r+b", buffering=0) as file:
            if file.read(8) != np.int64(address.token).tobytes():
                raise OSError(f"{address.path} is another file")
            return cls(os.dup(file.fileno()), address.images, address.capacity)

    @property
    def bytes_used(self) -> int:
        return int(self._header[_USED])

    @property
    def is_closed(self) -> bool:
        """Whether the cache takes no more images, because it is full or memory has run short."""
        return bool(self._header[_IS_CLOSED])

    def find(self, samples: Ints) -> Ints:
        """Return `[samples, 3]`: each image's offset in `pixels`, its height and its width.

        The height is 0 for an image that is not in the cache.
        """
        with self._locked():
            return self._table[samples]

    def add(self, sample: int, pixels: Pixels) -> int | None:
        """Store an image, and return its offset in `pixels`, or None if there is no room for it."""
        height, width, _ = pixels.shape
        with self._locked():
            if self._table[sample, 1:].tolist() == [height, width]:
                return int(self._table[sample, 0])  # Another process has just decoded it too.
            offset = self._reserve(pixels.nbytes)
        if offset is None:
            return None
        # The copy needs no lock, since the image enters the table only after it is fully written.
        os.pwrite(self._file, np.ascontiguousarray(pixels).data, self._pixels_start + offset)
        with self._locked():
            self._table[sample] = offset, height, width
        return offset

    def _reserve(self, size: int) -> int | None:
        start = self.bytes_used
        is_check_due = not start or start % _BYTES_BETWEEN_CHECKS + size >= _BYTES_BETWEEN_CHECKS
        if self.is_closed or start + size > self.capacity or (is_check_due and is_memory_short()):
            self._header[_IS_CLOSED] = True
            return None
        self._header[_USED] = start + size
        return start

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock that excludes other processes from the cache's header and table.

        It is a file lock, which the operating system releases if the process that holds it is
        killed.
        """
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def _pixels_start(images: int) -> int:
    return 8 * _HEADER_LENGTH + TABLE_BYTES_AN_IMAGE * images
