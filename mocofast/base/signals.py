"""The signals that ask a process to stop, and handling them for a while."""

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
    """Work was cut short on request, on all ranks together."""


@contextmanager
def stop_requests() -> Iterator[ShouldStop]:
    """Yields what tells, between two steps, whether a signal has come or the terminal has gone."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if log.isEnabledFor(logging.WARNING):
            # Past the logger, since the signal may have arrived in the middle of a message.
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
    """Under `nohup`, SIGHUP stays ignored."""
    previous = {}
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before or signal.SIG_DFL)


def leave_stop_signals_to_parent() -> None:
    """Schedulers and terminals signal every process. A parent needs its own until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
