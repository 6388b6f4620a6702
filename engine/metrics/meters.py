"""Running sums of the steps' metrics, which stay on the device until a row of metrics is logged."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.base.errors import UsageError

MOST_NAMED = 16


class Scores(NamedTuple):
    """One training step's loss, pretext accuracy and spread of the queries, as scalar tensors."""

    loss: Tensor
    top1: Tensor  # The share of queries whose own key scores highest.
    spread: Tensor  # The queries' variance, summed over their dimensions. 0 is a collapse.


class Sums(NamedTuple):
    """The scores summed over several steps, and the numbers of finite and of skipped steps.

    Checkpoints store the fields in this order.
    """

    loss: float
    top1: float
    spread: float
    good_steps: float
    skipped_steps: float


class Meters:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(len(Sums._fields), dtype=dtype, device=device)
        self._of_names = torch.zeros(MOST_NAMED, dtype=dtype, device=device)
        # The method's first step sets these two.
        self._names, self.has_top1 = list[str](), True

    def named(self, losses: Mapping[str, Tensor], logged: Mapping[str, Tensor]) -> list[Tensor]:
        """Check a method's losses and logged values, keep their names, and return those to sum.

        If there is only one loss and nothing else, the list is empty: the total loss has a sum
        already.
        """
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
        """Add one step's scores to the sums. A step that is not `finite` only counts as skipped."""
        scores, named = torch.where(finite, stacked_scores, 0).tensor_split([len(Scores._fields)])
        if len(named):
            self._of_names[: len(named)] += named
        good_steps, skipped_steps = finite[None], ~finite[None]
        self.tensor += torch.cat([scores, good_steps, skipped_steps])

    def read(self) -> Sums:
        """Return the sums as Python floats. This waits for the device."""
        return Sums(*self.tensor.tolist())

    def read_named(self) -> dict[str, float]:
        sums = self._of_names if len(self._names) > 1 else self.tensor
        return dict(zip(self._names, sums.tolist(), strict=False))

    def tensors(self) -> dict[str, Tensor]:
        return {"meters": self.tensor, "named_meters": self._of_names}

    def read_since(self, earlier: Tensor) -> Sums:
        """Return what was added to the sums since `earlier`, which is a copy of `self.tensor`."""
        return Sums(*(self.tensor - earlier).tolist())

    def reset(self) -> None:
        self.tensor.zero_()
        self._of_names.zero_()
