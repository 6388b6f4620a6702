"""The schedule by which the training resolution grows during a run. It imports no torch.

Small views are cheap, and teach a young network nearly as much as large ones. A step's cost is
assumed to be proportional to its pixels. A step at `data.image_size` has a cost of 1.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from mocofast.base.errors import UsageError

# The value of `train.growth`: pairs of a share of the full resolution, and the share of the run's
# compute until which that resolution is used.
Growth = tuple[tuple[float, float], ...]

_SMALLEST_SIZE = 8
# Resolutions are rounded to multiples of a power of two that is at most 1/14 of the full one. At
# 224 px that is 16, a ViT's patch size.
_CELLS = 14


class Phase(NamedTuple):
    """A stretch of consecutive training steps whose views all have the same resolution."""

    size: int  # Pixels per side.
    cost: float  # The cost of one step, relative to a step at `data.image_size`.
    steps: range


def require_valid(growth: Growth) -> None:
    def is_a_pair_of_shares(pair: object) -> bool:
        match pair:
            case (int() | float() as side, int() | float() as until):
                return 0 < side <= 1 and 0 < until <= 1
        return False

    has_pairs = isinstance(growth, tuple) and all(map(is_a_pair_of_shares, growth))
    if not (has_pairs and all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(growth))):
        raise UsageError(
            f"train.growth is {growth}. Give pairs [side, until]: a share of data.image_size, and "
            "the share of the compute until which it is used. Both must rise, above 0 and up to 1. "
            "[[0.5,0.25]] is half the resolution for a quarter of the compute, and [] is no growth."
        )


def shares_of_compute(growth: Growth, image_size: int) -> dict[int, float]:
    """Return the share of a run's compute that is spent at each resolution, smallest first."""
    multiple = 2 ** max(1, (image_size // _CELLS).bit_length() - 1)
    shares: dict[int, float] = {}
    for (_, start), (side, end) in pairwise([(0, 0), *growth, (1, 1)]):
        rounded = max(_SMALLEST_SIZE, multiple * round(side * image_size / multiple))
        size = image_size if side == 1 else min(rounded, image_size)
        if end > start:
            shares[size] = shares.get(size, 0) + end - start
    return shares


class SizeSchedule:
    """The division of a run's steps into phases, each with its own resolution.

    The resolutions are spread over the first `growth_steps` steps, or by default over the whole
    run. An extended run has more steps than `growth_steps`, and spends the rest at the last
    resolution.
    """

    def __init__(
        self, growth: Growth, image_size: int, total_steps: int, growth_steps: int | None = None
    ) -> None:
        growth_steps = min(total_steps, growth_steps or total_steps)
        shares = shares_of_compute(growth, image_size)
        costs = {size: (size / image_size) ** 2 for size in shares}
        lengths = [shares[size] / costs[size] for size in shares]
        # The starts are rounded down, so that even a run of one step ends at the last resolution.
        starts = [
            math.floor(growth_steps * sum(lengths[:number]) / sum(lengths))
            for number in range(len(lengths))
        ]
        spans = (range(*ends) for ends in pairwise([*starts, total_steps]))
        phases = (Phase(size, costs[size], steps) for size, steps in zip(costs, spans, strict=True))
        self.phases = [phase for phase in phases if phase.steps]
        self.total_cost = self.cost_until(total_steps)

    def phase_of(self, step: int) -> Phase:
        """Return the phase that contains `step`, counted from 0, or the last one after the end."""
        return next((phase for phase in self.phases if step in phase.steps), self.phases[-1])

    def cost_until(self, step: float) -> float:
        """Return the total cost of all steps before `step`. A full-resolution step costs 1."""
        *earlier, last = self.phases
        spent = sum(p.cost * min(max(0, step - p.steps.start), len(p.steps)) for p in earlier)
        return spent + last.cost * max(0, step - last.steps.start)
