"""A list and a sort that spill to files in a scratch folder, to keep their memory use bounded."""

import heapq
import pickle
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar
from uuid import uuid4

T = TypeVar("T")

BATCH = 1024
SORTED_AT_ONCE = 256 * BATCH


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Spill(Generic[T]):
    """An append-only list that writes its items to a scratch file in batches as it grows.

    It keeps no file open, so many can exist at once, and a worker process can return one.
    """

    def __init__(self, scratch: Path, items: Iterable[T] = ()) -> None:
        self._scratch = scratch
        self._file: Path | None = None
        self._written_batches = 0
        self._newest: list[T] = []
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._newest.append(item)
        if len(self._newest) == BATCH:
            self._file = self._file or self._scratch / uuid4().hex
            with self._file.open("ab") as stream:
                pickle.dump(self._newest, stream)
            self._written_batches += 1
            self._newest = []

    def __len__(self) -> int:
        return self._written_batches * BATCH + len(self._newest)

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._written_batches):
            assert self._file is not None
            with self._file.open("rb") as stream:
                stream.seek(offset)
                batch, offset = pickle.load(stream), stream.tell()
            yield from batch
        yield from self._newest

    def drain(self) -> Iterator[T]:
        """Yield all the items one last time, and then delete their scratch file."""
        yield from self
        if self._file:
            self._file.unlink()


Row = TypeVar("Row", bound=tuple[Any, ...])


def sorted_on_disk(rows: Iterable[Row], scratch: Path) -> Iterator[Row]:
    """Return an iterator over the rows in sorted order, using an external merge sort in `scratch`.

    All of `rows` is consumed before this function returns.
    """
    runs = []
    for run in batched(rows, SORTED_AT_ONCE):
        run.sort()
        is_last = len(run) < SORTED_AT_ONCE
        runs.append(iter(run) if is_last else Spill(scratch, run).drain())
    return iter(heapq.merge(*runs))
