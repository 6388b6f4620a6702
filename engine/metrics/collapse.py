"""Detecting representation collapse, without mistaking the start of a healthy run for it.

In both, the queries are bunched together and the loss is near chance. A healthy run grows out of
that. A run whose queries are all equal has no gradient, and a run whose weights have blown up has
too small a gradient to recover.
"""

from dataclasses import dataclass

from mocofast.engine.metrics.meters import Sums

NO_SPREAD, _LOW_SPREAD, _HEALTHY_SPREAD = 1e-7, 1e-3, 1e-2
_NEAR_CHANCE = 0.99
_BLOWN_UP = 10
_LEARNING_SPREAD, _LEARNING_LOSS = 0.1, 0.9


def is_stuck(loss: float, spread: float, chance_loss: float | None) -> bool:
    """Return whether the queries have almost no variance (`spread`), or the loss is near chance."""
    return spread < _LOW_SPREAD or (chance_loss is not None and loss > _NEAR_CHANCE * chance_loss)


@dataclass
class CollapseWatch:
    """Tracks from step to step whether a run is healthy, has exploding weights or has collapsed."""

    chance_loss: float | None
    healthy_norm: float  # The norm of all weights when the run was last seen healthy.
    is_healthy: bool = True
    has_blown_up: bool = False
    streak: int = 0  # Collapsed steps in a row. While it is above 0, every step must be reviewed.

    def review(self, step: Sums, weights_norm: float) -> None:
        """Update the run's health from a single step's scores and the weights' norm after it."""
        # A step's scores are computed before its update, so they describe the weights that were
        # last reviewed.
        is_low = self.chance_loss is None or step.loss < _LEARNING_LOSS * self.chance_loss
        learns = step.spread > _LEARNING_SPREAD and is_low
        has_recovered = self.has_blown_up and learns
        self.has_blown_up = weights_norm > _BLOWN_UP * self.healthy_norm and not has_recovered
        if step.good_steps:
            stuck = is_stuck(step.loss, step.spread, self.chance_loss)
            has_collapsed = step.spread < NO_SPREAD or (self.has_blown_up and stuck)
            self.is_healthy = step.spread > _HEALTHY_SPREAD and not self.has_blown_up
        else:
            has_collapsed = self.has_blown_up
            self.is_healthy &= not self.has_blown_up
        self.streak = self.streak + 1 if has_collapsed else 0
        if self.is_healthy:
            self.healthy_norm = weights_norm
