"""Ending a rank that has stopped moving."""

import faulthandler

_STDERR = 2


def watch_for_hang(timeout_s: int) -> None:
    """Unless called again in time, print every thread's stack and exit with status 1.

    NCCL's own time-out does not see collectives inside a CUDA graph, nor a stuck file system.
    """
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_STDERR)


def stop_watching() -> None:
    faulthandler.cancel_dump_traceback_later()
