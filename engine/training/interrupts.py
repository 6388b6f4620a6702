"""What ends a run from outside the step: a signal, or a rank that has stopped moving."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mocofast.data.workers import STOP_SIGNALS

log = logging.getLogger(__name__)
_STDERR = 2


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect stop signals in a list, for the loop to act on between two steps."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if log.isEnabledFor(logging.WARNING):
            # Past the logger, since the signal may have arrived in the middle of a message.
            message = f"\n{signal.Signals(number).name}: saving after this step.\n"
            os.write(_STDERR, message.encode())

    previous = {}
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def watch_for_hang(timeout_s: int) -> None:
    """Unless called again in time, print every thread's stack and exit with status 1.

    NCCL's own time-out does not see collectives inside a CUDA graph, nor a stuck file system.
    """
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_STDERR)


def stop_watching() -> None:
    faulthandler.cancel_dump_traceback_later()
