"""The one retry policy, for storage that is away."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from mocofast.base.errors import StorageAway

log = logging.getLogger(__name__)
T = TypeVar("T")

# The seconds for which a loader's read is retried in silence, for which listing and packing are
# retried, and for which a run waits.
HICCUP_S, LISTING_S, OUTAGE_S = 1.0, 30.0, 120.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class AskedToWait(StorageAway):
    """The server has said when to come back, with the header `Retry-After`."""

    not_before = 0.0  # By `time.monotonic`, which all processes of a machine share.


def retrying(
    action: Callable[[], T], seconds: float, should_stop: Callable[[], bool] | None = None
) -> T:
    """Repeat `action` while it raises `StorageAway`, for `seconds` from its first failure.

    No attempt is made during a pause that the server has asked for. A loader's read leaves a long
    pause to its caller, which can notice a signal. For all others, the `seconds` start only at the
    end of the first pause.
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
    """Returns False if a stop request has cut the sleep short."""
    while (left := end - time.monotonic()) > 0:
        if should_stop and should_stop():
            return False
        time.sleep(min(left, _LONGEST_PAUSE_S))
    return True
