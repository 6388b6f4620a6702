"""Sums over the steps since the last row of metrics. They stay on the device until it is due."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.base.errors import UsageError

MOST_NAMED = 16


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
        self._of_names = torch.zeros(MOST_NAMED, dtype=dtype, device=device)
        # The method's first step shows these.
        self._names, self.has_top1 = list[str](), True

    def named(self, losses: Mapping[str, Tensor], logged: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the values that need a sum of their own. A method's only loss needs none."""
        if not (isinstance(losses, Mapping) and losses):
            raise UsageError("`losses` must return a dict of names and scalar tensors.")
        values = {f"loss/{name}": value for name, value in losses.items()}
        values |= {f"metric/{name}": value for name, value in logged.items()}
        if odd := [name for name, v in values.items() if not isinstance(v, Tensor) or v.ndim]:
            raise UsageError(f"{odd[0]} must be a scalar tensor. Take its mean over the images.")
        if len(values) > MOST_NAMED:
            raise UsageError(f"A method may have at most {MOST_NAMED} losses and logged values.")
        self._names = list(values)
        return list(values.values()) if len(values) > 1 else []

    def add(self, stacked_scores: Tensor, finite: Tensor) -> None:
        """A step that was not finite is only counted."""
        scores, named = torch.where(finite, stacked_scores, 0).tensor_split([len(Scores._fields)])
        if len(named):
            self._of_names[: len(named)] += named
        good_steps, skipped_steps = finite[None], ~finite[None]
        self.tensor += torch.cat([scores, good_steps, skipped_steps])

    def read(self) -> Sums:
        """It waits for the device."""
        return Sums(*self.tensor.tolist())

    def read_named(self) -> dict[str, float]:
        sums = self._of_names if len(self._names) > 1 else self.tensor
        return dict(zip(self._names, sums.tolist(), strict=False))

    def tensors(self) -> dict[str, Tensor]:
        return {"meters": self.tensor, "named_meters": self._of_names}

    def read_since(self, earlier: Tensor) -> Sums:
        """What was added since `tensor` was `earlier`."""
        return Sums(*(self.tensor - earlier).tolist())

    def reset(self) -> None:
        self.tensor.zero_()
        self._of_names.zero_()
