"""Where each parameter lies in an encoder's flat buffers.

    | predictor | head | patch head | backbone | frozen parameters |

Within each part, the parameters lie in the order in which the backward pass gives their gradients,
except that those of convolutions and linear layers come before the rest, such as BatchNorm's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mocofast.kernels.optim.rows import ROW

_ALIGNMENT = ROW  # The alignment, in elements. It also keeps every view fit for 128-bit loads.
_PARTS = ("predictor", "head", "patch_head", "backbone")


class Slot(NamedTuple):
    """One parameter's place in an encoder's flat buffers."""

    name: str
    shape: torch.Size
    start: int
    is_trained: bool
    # Whether the parameter belongs to a plain convolution or linear layer, where autocast would
    # round it to 16 bits anyway.
    is_multiplied: bool

    @property
    def part(self) -> str:
        return self.name.partition(".")[0]

    @property
    def end(self) -> int:
        return self.start + math.ceil(self.shape.numel() / _ALIGNMENT) * _ALIGNMENT

    def view(self, flat: Tensor) -> Tensor:
        """Return this parameter's view of `flat`. Convolution weights are stored channels-last."""
        values = flat[self.start : self.start + self.shape.numel()]
        if not (self.is_multiplied and len(self.shape) == 4):
            return values.view(self.shape)
        out_channels, in_channels, height, width = self.shape
        return values.view(out_channels, height, width, in_channels).permute(0, 3, 1, 2)


def lay_out(encoder: nn.Module) -> list[Slot]:
    unplaced = []
    for name, parameter in reversed(list(encoder.named_parameters())):
        module = encoder.get_submodule(name.rpartition(".")[0])
        is_multiplied = type(module) in (nn.Conv2d, nn.Linear)
        unplaced.append(Slot(name, parameter.shape, 0, parameter.requires_grad, is_multiplied))
    unplaced.sort(key=lambda s: (not s.is_trained, _PARTS.index(s.part), not s.is_multiplied))
    slots: list[Slot] = []
    for slot in unplaced:
        slots.append(slot._replace(start=slots[-1].end if slots else 0))
    return slots
