"""The base class for the kernels' check cases, with their random inputs and their tolerances."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from torch import Tensor

from mocofast.kernels.comparison import Expected, Tensors

# The relative error allowed in a result that is stored in, or has passed through, each dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FP32_TOLERANCE = TOLERANCE[torch.float32]


class Noise:
    """A source of normally distributed test inputs that are the same on every device.

    It repeats a fixed table of random numbers, so hundreds of millions are quick to draw.
    """

    _PERIOD = 100_003  # The period is a prime, so that it does not line up with any tensor's rows.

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
        """Return a random channels-last `[N, C, H, W]` activation for checking BatchNorm.

        Each BN group and channel has its own mean and standard deviation. The means are about half
        a standard deviation, or an error in the terms that correct for the mean would not show.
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
        """Run the kernel on `inputs` without modifying them, and return its outputs by name."""

    @abstractmethod
    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]: ...


def untuned_convolutions() -> AbstractContextManager[None]:
    """Return a context in which cuDNN is deterministic, with no algorithm search and no TF32.

    Use it for convolutions that are checked and not timed. torch caches the first algorithm that it
    picks for a shape, whether or not it searched. It caches the deterministic ones separately, so
    the training run's own convolutions still get their search.
    """
    cudnn = torch.backends.cudnn
    settings: AbstractContextManager[None] = cudnn.flags(
        enabled=cudnn.enabled, benchmark=False, deterministic=True, allow_tf32=False
    )
    return settings
