"""Handling the signals that ask a process to stop, so that a run can save before it exits."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from mocofast.base import terminal

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
ShouldStop = Callable[[], bool]
_STDERR = 2


class Stopped(Exception):
    """An exception raised on all ranks together when a stop request has cut some work short."""


@contextmanager
def stop_requests() -> Iterator[ShouldStop]:
    """Catch stop signals during the block, and yield a function that says whether to stop.

    The function is meant to be called between steps. It returns true once a stop signal has arrived
    or the terminal has gone. A second Ctrl-C raises `KeyboardInterrupt` at once.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if log.isEnabledFor(logging.WARNING):
            # Bypass the logger, since the signal may have arrived in the middle of a message.
            message = f"\n{signal.Signals(number).name}: saving after this step.\n"
            with suppress(OSError):  # The same Ctrl-C may have ended the pipe's reader.
                os.write(_STDERR, message.encode())

    terminal.hung_up.clear()
    with handling(STOP_SIGNALS, note):
        yield lambda: bool(received) or terminal.hung_up.is_set()


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """Install `handler` for the signals `numbers` during the block, then restore the old handlers.

    If SIGHUP is being ignored, as under `nohup`, it stays ignored. Outside the main thread, nothing
    is installed.
    """
    previous = {}
    # Python lets only the main thread set signal handlers.
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before or signal.SIG_DFL)


def leave_stop_signals_to_parent() -> None:
    """Make this child process ignore the stop signals, so that its parent decides when it ends.

    Schedulers and terminals signal every process of a job, but the parent needs its children until
    it has saved a checkpoint.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
