"""The retry policy that all code uses when storage is temporarily unreachable."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from mocofast.base.errors import StorageAway

log = logging.getLogger(__name__)
T = TypeVar("T")

# How many seconds to keep retrying: HICCUP_S for a loader's read, which is retried silently,
# LISTING_S for listing and packing a dataset, and OUTAGE_S for a training run.
HICCUP_S, LISTING_S, OUTAGE_S = 1.0, 30.0, 120.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class AskedToWait(StorageAway):
    """A storage outage in which the server has said when to retry, in a `Retry-After` header."""

    # The earliest time to retry, by `time.monotonic`, which all processes of a machine share.
    not_before = 0.0


def retrying(
    action: Callable[[], T], seconds: float, should_stop: Callable[[], bool] | None = None
) -> T:
    """Return `action()`, retrying on `StorageAway` for up to `seconds` after its first failure.

    Raise `StorageAway` if the time runs out or `should_stop` returns true. No attempt is made
    during a pause that the server has asked for. If the first failure asks for a pause, the
    `seconds` start only when that pause ends.

    A loader's read, recognised by `seconds == HICCUP_S`, is the exception. It logs no warning, and
    it raises at once if the pause is too long, so that the waiting is left to its caller, which can
    notice a signal.
    """
    deadline, pause, is_told = None, _FIRST_PAUSE_S, seconds != HICCUP_S
    while True:
        try:
            return action()
        except StorageAway as error:
            outage, now = error, time.monotonic()
        not_before = max(now, outage.not_before) if isinstance(outage, AskedToWait) else now
        if deadline is None:
            deadline = (not_before if is_told else now) + seconds
            if is_told:
                log.warning(f"{outage} Waiting up to {round(deadline - now, 1):g} s for it.")
        if not_before > deadline or not _sleep_until(max(now + pause, not_before), should_stop):
            remedy = "Check the connection, or that its storage is mounted."
            raise (StorageAway(f"{outage} {remedy}") if is_told else outage) from None
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def _sleep_until(end: float, should_stop: Callable[[], bool] | None) -> bool:
    """Sleep until the monotonic time `end`. Return False if `should_stop` cut the sleep short."""
    while (left := end - time.monotonic()) > 0:
        if should_stop and should_stop():
            return False
        time.sleep(min(left, _LONGEST_PAUSE_S))
    return True
