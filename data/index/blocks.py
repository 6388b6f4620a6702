"""A table of names with numbers, compressed in blocks, so that any row is quick to read."""

import os
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from mocofast.data.index.columns import Column

ROWS = 64  # In each block but the last. A part of the index's format.

Row = tuple[str, list[int]]


def append_block(
    data: Column, ends: Column, names: Sequence[str], numbers: Sequence[Sequence[int]]
) -> None:
    """A block is its count of rows and of numbers in each, the numbers, and then the names."""
    table = np.array(numbers, "<i8")
    content = bytes(table.shape) + table.tobytes() + os.fsencode("\0".join(names))
    data.append(np.frombuffer(zlib.compress(content), np.uint8))
    ends.append([len(data)])


class Blocks:
    def __init__(self, data: Tensor, ends: Tensor) -> None:
        self._data, self._ends = data.numpy(), ends.numpy()

    def __getitem__(self, row: int) -> Row:
        block, within = divmod(int(row), ROWS)
        names, numbers = self._read(block)
        return os.fsdecode(names[within]), numbers[within].tolist()

    def __iter__(self) -> Iterator[Row]:
        for block in range(len(self._ends)):
            names, numbers = self._read(block)
            yield from zip(map(os.fsdecode, names), numbers.tolist(), strict=True)

    def _read(self, block: int) -> tuple[list[bytes], np.ndarray]:
        start = self._ends[block - 1] if block else 0
        content = zlib.decompress(self._data[start : self._ends[block]].data)
        rows, width = content[:2]
        numbers = np.frombuffer(content, "<i8", rows * width, offset=2).reshape(rows, width)
        return content[2 + numbers.nbytes :].split(b"\0"), numbers
