"""Sums over the steps since the last row of metrics. They stay on the device until it is due."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.base.errors import UsageError

MOST_LOSSES = 8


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
        self._of_losses = torch.zeros(MOST_LOSSES, dtype=dtype, device=device)
        # The method's first step shows these.
        self._loss_names, self.has_top1 = list[str](), True

    def named_losses(self, losses: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the losses that need a sum of their own. A method's only loss needs none."""
        are_named = isinstance(losses, Mapping) and 0 < len(losses) <= MOST_LOSSES
        if not (are_named and all(isinstance(v, Tensor) and not v.ndim for v in losses.values())):
            raise UsageError(f"`losses` must return a dict of 1 to {MOST_LOSSES} scalar tensors.")
        self._loss_names = list(losses)
        return list(losses.values()) if len(losses) > 1 else []

    def add(self, stacked_scores: Tensor, finite: Tensor) -> None:
        """A step that was not finite is only counted."""
        scores, losses = torch.where(finite, stacked_scores, 0).tensor_split([len(Scores._fields)])
        if len(losses):
            self._of_losses[: len(losses)] += losses
        good_steps, skipped_steps = finite[None], ~finite[None]
        self.tensor += torch.cat([scores, good_steps, skipped_steps])

    def read(self) -> Sums:
        """It waits for the device."""
        return Sums(*self.tensor.tolist())

    def read_losses(self) -> dict[str, float]:
        sums = self._of_losses if len(self._loss_names) > 1 else self.tensor
        return dict(zip(self._loss_names, sums.tolist(), strict=False))

    def tensors(self) -> dict[str, Tensor]:
        return {"meters": self.tensor, "loss_meters": self._of_losses}

    def read_since(self, earlier: Tensor) -> Sums:
        """What was added since `tensor` was `earlier`."""
        return Sums(*(self.tensor - earlier).tolist())

    def reset(self) -> None:
        self.tensor.zero_()
        self._of_losses.zero_()
