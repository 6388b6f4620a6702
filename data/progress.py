"""Progress lines for long work, which forked worker processes may share."""

import logging
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 5.0
_COUNTED_AT_ONCE = 1024


class Progress:
    """A line every few seconds, and one at the end if the total is known."""

    def __init__(self, what: str, unit: str, total: int | None = None) -> None:
        self._what, self._unit, self._total = what, unit, total
        self._done = multiprocessing.RawValue("q", 0)
        self._shown_at = multiprocessing.RawValue("d", time.monotonic())
        self._lock = multiprocessing.Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done.value += amount
            done, now = self._done.value, time.monotonic()
            is_due = now - self._shown_at.value >= SECONDS_BETWEEN_LINES
            if is_due:
                self._shown_at.value = now
        if is_due or (amount and done == self._total):
            of_total = "" if self._total is None else f" of {self._total:,}"
            log.info(f"{self._what}: {done:,}{of_total} {self._unit}")

    def count(self, items: Iterable[T]) -> Iterator[T]:
        """For items that come too fast to take the lock for each."""
        taken = 0
        for taken, item in enumerate(items, start=1):
            if taken % _COUNTED_AT_ONCE == 0:
                self.advance(_COUNTED_AT_ONCE)
            yield item
        self.advance(taken % _COUNTED_AT_ONCE)
