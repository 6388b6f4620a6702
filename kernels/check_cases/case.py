"""What a case is: its inputs, the kernel's outputs, and how far those may be off."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# The relative error of a result that is stored in, or has passed through, each dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FP32_TOLERANCE = TOLERANCE[torch.float32]


class Expected(NamedTuple):
    """The error's norm may be `tolerance` times that of `values`, or of `least_norm` if larger."""

    values: Tensor
    tolerance: float
    least_norm: Tensor | float = 0.0


class Noise:
    """Normal numbers that are the same on any device, and quick to draw by the hundred million."""

    _PERIOD = 100_003  # A prime, so that it lines up with no tensor's rows.

    def __init__(self, device: torch.device) -> None:
        table = torch.randn(2 * self._PERIOD, generator=torch.Generator().manual_seed(0))
        # On a coarse grid, two numbers are equal or clearly apart, so all max-pools agree.
        self._table, self._start = ((32 * table).round() / 32).to(device), 0
        self.device = device

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._start = (self._start + 7919) % self._PERIOD
        period = self._table[self._start : self._start + self._PERIOD].to(dtype)
        count = torch.Size(shape).numel()
        return period.repeat(count // self._PERIOD + 1)[:count].view(shape)

    def pixels(self, *shape: int) -> Tensor:
        return (128 + 60 * self(*shape)).clamp(0, 255).to(torch.uint8)


class Case(ABC):
    kernel: ClassVar[str]

    @abstractmethod
    def make_inputs(self, noise: Noise) -> Tensors: ...

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """The kernel's outputs. It leaves `inputs` as they are."""

    @abstractmethod
    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]: ...


def norm(values: Tensor) -> Tensor:
    """Summed in fp32 at least, with no wide copy of a 16-bit tensor."""
    wide = torch.promote_types(values.dtype, torch.float32)
    length: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return length
