"""What ends a run from outside the step: a signal, or a rank that has stopped moving."""

import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mocofast.data.workers import STOP_SIGNALS

_STDERR = 2


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect stop signals in a list, for the loop to act on between two steps."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        os.write(_STDERR, f"\n{signal.Signals(number).name}: saving after this step.\n".encode())

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, note) for n in (STOP_SIGNALS if on_main_thread else ())}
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
