"""Measuring whether a change speeds up training, without being fooled by noise or trial order."""

import math
from collections.abc import Callable
from typing import NamedTuple

LEAST_GAIN = 1.15
_SECONDS_A_TRIAL = 1.0

# A trial takes the minimum number of batches to time, and returns the seconds per batch.
Trial = Callable[[int], float]


class Remedy(NamedTuple):
    """A piece of advice against a bottleneck, with the flags or command that would apply it."""

    cause: str
    advice: str
    flags: str = ""
    gain: float | None = None  # The measured speed-up factor, or None if it was not tried.

    def describe(self) -> str:
        found = f"{self.gain:.1f}x as fast here" if self.gain else "not tried"
        return f"{self.advice}{': ' * bool(self.flags)}{self.flags} ({found})."


def measured_gain(present: Trial, changed: Trial, seconds_a_batch: float) -> float | None:
    """Return the speed-up factor of `changed` over `present`, or None if it is below `LEAST_GAIN`.

    The changed setting is timed both before and after the present one, and its worse time counts.
    So a cache that one trial warms for the next cannot pass for a gain. `seconds_a_batch` is an
    estimate, which sets the number of batches in a trial.
    """
    batches = min(1000, math.ceil(_SECONDS_A_TRIAL / max(seconds_a_batch, 1e-6)))
    first, between = changed(batches), present(batches)
    if between < LEAST_GAIN * first:
        return None
    gain = between / max(first, changed(batches))
    return gain if gain >= LEAST_GAIN else None


def best_first(remedies: list[Remedy]) -> list[Remedy]:
    return sorted(remedies, key=lambda remedy: -(remedy.gain or 0))
