"""Checking that a tuned step gives the same loss, statistics and gradients as stock torch's."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.engine.training.step import TrainStep
from mocofast.kernels.comparison import Gap, first_fault, relative_error


class _Limits(NamedTuple):
    """The relative errors allowed between a tuned step's results and those of stock torch.

    They are far wider than the kernels' own limits, because rounding flips many ReLUs on or off.
    """

    statistics: float
    norm: float  # The error in the norm of one tensor's gradient. A missing one is off by 1.
    # The distance between two gradients scaled to a norm of 1. Unrelated ones are 1.4 apart.
    direction: float


_LIMITS = {
    torch.bfloat16: _Limits(statistics=2e-2, norm=0.3, direction=0.7),
    torch.float16: _Limits(statistics=5e-3, norm=0.15, direction=0.4),
    torch.float32: _Limits(statistics=1e-4, norm=0.03, direction=0.1),
}
_TINY = 1e-30


class WrongResult(Exception):
    pass


class Results(NamedTuple):
    """The loss, BatchNorm statistics and gradients of one training step, for a comparison.

    They are copied to the CPU, so that they outlive their step and take none of the device's
    memory.
    """

    statistics: dict[str, Tensor]
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, step: TrainStep) -> "Results":
        """Copy the results from a `TrainStep` that has run exactly once, with no weight decay.

        The gradients are read from the optimizer's first moments, which are then multiples of them.
        """
        statistics = {"loss": torch.tensor(step.meters.read().loss)}
        for role, encoder in step.encoders.items():
            if len(running := encoder.running_statistics):
                statistics[f"{role} encoder's BatchNorm state"] = running.to("cpu", copy=True)
        gradients = {
            name.partition(".")[2]: moment.to("cpu", copy=True)
            for name, moment in step.tensors().items()
            if name.startswith(("velocity.", "exp_avg."))
        }
        return cls(statistics, gradients)


def require_agreement(found: Results, plain: Results, dtype: torch.dtype) -> None:
    if fault := first_fault(step_gaps, found, plain, dtype):
        raise WrongResult(fault)


def step_gaps(found: Results, plain: Results, dtype: torch.dtype) -> Iterator[Gap]:
    """Yield each error of the `found` results against the `plain` torch step's, with its limit.

    Gradients are compared tensor by tensor, since a few tensors hold most of the total norm.
    """
    limits = _LIMITS[dtype]
    for name, wanted in plain.statistics.items():
        error = relative_error(found.statistics[name], wanted)
        yield Gap(name, "in norm", error, limits.statistics)
    for name, scale in _scales(plain.gradients).items():
        actual, wanted = found.gradients[name], plain.gradients[name]
        actual_norm, wanted_norm = float(actual.norm()), float(wanted.norm())
        output = f"gradient of {name}"
        yield Gap(output, "in norm", abs(actual_norm - wanted_norm) / scale, limits.norm)
        turn = torch.sub(wanted, actual, alpha=wanted_norm / max(actual_norm, _TINY))
        yield Gap(output, "in direction", float(turn.norm()) / scale, limits.direction)


def _scales(gradients: dict[str, Tensor]) -> dict[str, float]:
    """Return the norm by which each gradient's errors are divided, which is usually its own norm.

    But a later BatchNorm can cancel a bias or a scale, and leave only rounding noise as its
    gradient. So a vector's RMS counts as at least a quarter of that of its layer's other tensor.
    """
    sizes = {name: float(grad.norm()) / math.sqrt(grad.numel()) for name, grad in gradients.items()}
    vectors = [name for name, grad in gradients.items() if grad.ndim == 1]
    typical = median(sizes[name] for name in vectors) if vectors else 0.0
    least = dict.fromkeys(sizes, _TINY)
    for name in vectors:
        layer, _, kind = name.rpartition(".")
        other = f"{layer}.{'bias' if kind == 'weight' else 'weight'}"
        # LARS rescales a matrix's gradient, so that alone may not tell how large a bias's would be.
        least[name] += max(sizes.get(other, 0.0), 0.0 if other in vectors else typical) / 4
    return {n: max(sizes[n], least[n]) * math.sqrt(grad.numel()) for n, grad in gradients.items()}
