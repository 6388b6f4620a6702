"""The one retry policy, for storage that is away."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from mocofast.errors import StorageAway

log = logging.getLogger(__name__)
T = TypeVar("T")

# How long a loader's read tries in silence; listing and packing try; and a run waits.
HICCUP_S, LISTING_S, OUTAGE_S = 1.0, 30.0, 120.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


def retrying(
    action: Callable[[], T], seconds: float, should_stop: Callable[[], bool] | None = None
) -> T:
    """Repeat `action` while it raises `StorageAway`, for `seconds` from its first failure."""
    deadline, pause, is_told = None, _FIRST_PAUSE_S, seconds != HICCUP_S
    while True:
        try:
            return action()
        except StorageAway as outage:
            if deadline is None and is_told:
                log.warning(f"{outage} Waiting up to {seconds:g} s for it.")
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() > deadline or (should_stop and should_stop()):
                remedy = "Check the connection, or that its storage is mounted."
                raise (StorageAway(f"{outage} {remedy}") if is_told else outage) from None
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)
