"""What a case is: its inputs, the kernel's outputs, and how far those may be off."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from torch import Tensor

from mocofast.kernels.comparison import Expected, Tensors

# The relative error of a result that is stored in, or has passed through, each dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FP32_TOLERANCE = TOLERANCE[torch.float32]


class Noise:
    """Normal numbers that are the same on any device, and quick to draw by the hundred million."""

    _PERIOD = 100_003  # A prime, so that it lines up with no tensor's rows.

    def __init__(self, device: torch.device) -> None:
        table = torch.randn(2 * self._PERIOD, generator=torch.Generator().manual_seed(0))
        self._table, self._start = table.to(device), 0
        self.device = device

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._start = (self._start + 7919) % self._PERIOD
        period = self._table[self._start : self._start + self._PERIOD].to(dtype)
        count = torch.Size(shape).numel()
        return period.repeat(count // self._PERIOD + 1)[:count].view(shape)

    def activation(self, shape: Sequence[int], group_size: int, dtype: torch.dtype) -> Tensor:
        """Channels-last `[N, C, H, W]`, in which each group and channel has its own statistics.

        The means are about half a spread, or the terms that correct for them would leave no trace.
        """
        samples, channels, height, width = shape
        groups = samples // group_size
        spread = 1 + 0.4 * self(groups, 1, channels).tanh()
        mean = spread * (0.5 + 0.3 * self(groups, 1, channels).tanh())
        rows = self(groups, group_size * height * width, channels, dtype=dtype)
        rows = torch.addcmul(mean.to(dtype), rows, spread.to(dtype))
        return rows.view(samples, height, width, channels).permute(0, 3, 1, 2)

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


def untuned_convolutions() -> AbstractContextManager[None]:
    """cuDNN with no search and no TF32, for convolutions that are checked and not timed.

    torch keeps the first algorithm that it takes for a shape, searched for or not. It keeps the
    deterministic ones apart, so the run's own convolutions still get their search.
    """
    cudnn = torch.backends.cudnn
    settings: AbstractContextManager[None] = cudnn.flags(
        enabled=cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False
    )
    return settings
