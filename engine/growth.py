"""An image size that grows during a run, as a function of the step. It imports no torch.

Small views are cheap, and teach a young network nearly as much as large ones. A step's cost is
taken to follow its pixels, and is counted in steps at `data.image_size`.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from mocofast.base.errors import UsageError

Growth = tuple[tuple[float, float], ...]  # `train.growth`

_SMALLEST_SIZE = 8
_CELLS = 14  # So that the sizes below 224 px are multiples of 16, a ViT's patch.


class Phase(NamedTuple):
    """The steps that have one size."""

    size: int
    cost: float  # Of each of them.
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
            f"train.growth is {growth}. Give pairs [side, until] that both rise, above 0 and up to "
            "1. [[0.5,0.25]] is half the side for a quarter of the compute, and [] is no growth."
        )


def shares_of_compute(growth: Growth, image_size: int) -> dict[int, float]:
    """By the views' size, smallest first."""
    multiple = 2 ** max(1, (image_size // _CELLS).bit_length() - 1)
    shares: dict[int, float] = {}
    for (_, start), (side, end) in pairwise([(0, 0), *growth, (1, 1)]):
        rounded = max(_SMALLEST_SIZE, multiple * round(side * image_size / multiple))
        size = image_size if side == 1 else min(rounded, image_size)
        if end > start:
            shares[size] = shares.get(size, 0) + end - start
    return shares


class SizeSchedule:
    """The sizes are laid out over `growth_steps`, or else over the whole run.

    An extended run has more steps than that, and spends them at the last size.
    """

    def __init__(
        self, growth: Growth, image_size: int, total_steps: int, growth_steps: int | None = None
    ) -> None:
        growth_steps = min(total_steps, growth_steps or total_steps)
        shares = shares_of_compute(growth, image_size)
        costs = {size: (size / image_size) ** 2 for size in shares}
        lengths = [shares[size] / costs[size] for size in shares]
        # Rounded down, so that even a run of one step ends at the last size.
        starts = [
            math.floor(growth_steps * sum(lengths[:number]) / sum(lengths))
            for number in range(len(lengths))
        ]
        spans = (range(*ends) for ends in pairwise([*starts, total_steps]))
        phases = (Phase(size, costs[size], steps) for size, steps in zip(costs, spans, strict=True))
        self.phases = [phase for phase in phases if phase.steps]
        self.total_cost = self.cost_until(total_steps)

    def phase_of(self, step: int) -> Phase:
        """Steps count from 0. The last phase goes on past the run's end."""
        return next((phase for phase in self.phases if step in phase.steps), self.phases[-1])

    def cost_until(self, step: float) -> float:
        """Of all the steps before this one."""
        *earlier, last = self.phases
        spent = sum(p.cost * min(max(0, step - p.steps.start), len(p.steps)) for p in earlier)
        return spent + last.cost * max(0, step - last.steps.start)
