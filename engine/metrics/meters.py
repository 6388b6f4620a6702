"""Sums over the steps since the last row of metrics. They stay on the device until it is due."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    """One step's scalars."""

    loss: Tensor
    top1: Tensor  # The share of queries whose own key scores highest.
    spread: Tensor  # The queries' variance, summed over their dimensions. 0 is a collapse.


class Sums(NamedTuple):
    """Checkpoints store them in this order."""

    loss: float
    top1: float
    spread: float
    good_steps: float
    skipped_steps: float


class Meters:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(len(Sums._fields), dtype=dtype, device=device)

    def add(self, stacked_scores: Tensor, finite: Tensor) -> None:
        """A step that was not finite is only counted."""
        scores = torch.where(finite, stacked_scores, 0)
        good_steps, skipped_steps = finite[None], ~finite[None]
        self.tensor += torch.cat([scores, good_steps, skipped_steps])

    def read(self) -> Sums:
        """It waits for the device."""
        return Sums(*self.tensor.tolist())

    def read_since(self, earlier: Tensor) -> Sums:
        """What was added since `tensor` was `earlier`."""
        return Sums(*(self.tensor - earlier).tolist())

    def reset(self) -> None:
        self.tensor.zero_()
