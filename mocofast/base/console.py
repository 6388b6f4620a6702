"""Showing the library's log and its progress on standard error.

All messages go through the logger named `mocofast`. A caller silences them by setting its level,
or takes them over by giving it a handler.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import TextIO, TypeVar, cast

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from mocofast.base.terminal import Stream, printable

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10.0

log = logging.getLogger("mocofast")
# The whole process shares one console, because rich can keep messages above a progress bar only if
# both are printed through the same console.
_console = Console(
    file=cast(TextIO, Stream("stderr")), markup=False, emoji=False, highlight=False, soft_wrap=True
)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            _console.print(f"{getattr(record, 'label', 'warning')}: {message}", style="yellow")
        else:
            _console.print(message)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print the `mocofast` logger's messages on standard error for the duration of the block.

    Do nothing if the caller has already given that logger a handler.
    """
    if log.handlers:
        yield
        return
    handler, level, propagate = _ConsoleHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False  # A handler on the root logger would show everything twice.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def announce(setup: dict[str, str], notes: Iterable[str]) -> None:
    """Log each entry of `setup` as an aligned line, then each note as a warning labelled "note"."""
    for name, value in setup.items():
        log.info(f"{name:<12} {value}")
    for note in notes:
        log.warning(note, extra={"label": "note"})


class _TimeLeft(TimeRemainingColumn):
    """A progress bar column that estimates the time left, allowing for slower work ahead.

    A task's `slowdown` field is the time that a remaining item will take, divided by the time that
    a recent item took.
    """

    def render(self, task: Task) -> Text:
        if task.total is not None:
            work_left = (task.total - task.completed) * task.fields.get("slowdown", 1)
            stretched = copy(task)
            stretched.total = task.completed + work_left
            return super().render(stretched)
        return super().render(task)


def progress_bar(shown: bool, transient: bool = False) -> Progress:
    """Return a rich progress bar, which is disabled unless it can be drawn beside the log.

    The bar is drawn only if `shown` is true, standard error is a terminal, and `log_to_console` is
    printing INFO messages there. A `transient` bar is erased when it ends.
    """
    logs_here = any(isinstance(handler, _ConsoleHandler) for handler in log.handlers)
    drawn = shown and _console.is_terminal and logs_here and log.isEnabledFor(logging.INFO)
    return Progress(
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        _TimeLeft(),
        TextColumn("{task.description}", markup=False),
        console=_console,
        disable=not drawn,
        transient=transient,
        redirect_stdout=False,
    )


def track(
    items: Iterable[T],
    description: str,
    total: int | None = None,
    shown: bool = True,
    size: Callable[[T], int] = lambda _: 1,
) -> Iterator[T]:
    """Yield the items while showing progress, unless `shown` is false.

    Progress is a bar where one can be drawn, and otherwise a log line every few seconds. Each item
    advances it by `size(item)`.
    """
    with progress_bar(shown, transient=total is None) as bar:
        task, of_total = bar.add_task(description, total=total), f"/{total:,}" if total else ""
        seconds = SECONDS_BETWEEN_LINES if bar.disable else 0.1
        done, due = 0, time.monotonic() + seconds
        for item in items:
            yield item
            done += size(item)
            if time.monotonic() >= due or done == total:
                due = time.monotonic() + seconds
                bar.update(task, completed=done)
                if shown and bar.disable:
                    log.info(f"{description}: {done:,}{of_total}")
