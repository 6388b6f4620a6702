"""Dynamic loss scaling for fp16, and the count of non-finite steps, both kept on the device."""

import torch
from torch import Tensor

_INITIAL, _LOWEST, _HIGHEST = 2.0**16, 1.0, 2.0**24
_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """The loss scale for fp16, which halves after an overflow and doubles after 2,000 good steps.

    `value` is the scale in use, and is always 1 unless `dynamic`. `bad_streak` counts the
    consecutive non-finite steps at the lowest scale.
    """

    def __init__(self, dynamic: bool, device: torch.device) -> None:
        self._dynamic = dynamic
        # Every checkpoint stores the scale, since a run may continue in another precision.
        self._scale = torch.full((), _INITIAL, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)
        self.value = self._scale if dynamic else torch.ones((), device=device)
        self.bad_streak = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, finite: Tensor) -> None:
        # An overflow is routine while the scale can still fall, so it does not count as a bad step.
        self.bad_streak.add_(self.value <= _LOWEST).masked_fill_(finite, 0)
        if not self._dynamic:
            return
        good_steps = torch.where(finite, self._good_steps + 1, 0)
        doubles = good_steps == _STEPS_BEFORE_DOUBLING
        factor = torch.where(finite, torch.where(doubles, 2.0, 1.0), 0.5)
        self._scale.mul_(factor).clamp_(_LOWEST, _HIGHEST)
        self._good_steps.copy_(torch.where(doubles, 0, good_steps))

    def tensors(self) -> dict[str, Tensor]:
        return {"loss_scale": self._scale, "loss_scale_good_steps": self._good_steps}
