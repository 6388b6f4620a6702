"""Whether a change helps, judged so that neither the order of the trials nor noise can say so."""

import math
from collections.abc import Callable
from typing import NamedTuple

LEAST_GAIN = 1.15
_SECONDS_A_TRIAL = 1.0

# It takes a least number of batches, and returns the seconds of one.
Trial = Callable[[int], float]


class Remedy(NamedTuple):
    cause: str
    advice: str
    flags: str = ""
    gain: float | None = None  # How many times as fast it was. None if it was not tried.

    def describe(self) -> str:
        found = f"{self.gain:.1f}x as fast here" if self.gain else "not tried"
        return f"{self.advice}{': ' * bool(self.flags)}{self.flags} ({found})."


def measured_gain(present: Trial, changed: Trial, seconds_a_batch: float) -> float | None:
    """The change runs before and after the present setting, and its worse time counts.

    So what one trial warms for the next cannot pass for a gain. None if it is too small.
    """
    batches = min(1000, math.ceil(_SECONDS_A_TRIAL / max(seconds_a_batch, 1e-6)))
    first, between = changed(batches), present(batches)
    if between < LEAST_GAIN * first:
        return None
    gain = between / max(first, changed(batches))
    return gain if gain >= LEAST_GAIN else None


def best_first(remedies: list[Remedy]) -> list[Remedy]:
    return sorted(remedies, key=lambda remedy: -(remedy.gain or 0))
