"""Whether a first step gave what the plain torch step gives: its loss, statistics and gradients."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.engine.training.step import TrainStep
from mocofast.kernels.comparison import Gap, first_fault, relative_error


class _Limits(NamedTuple):
    """Rounding picks the side of many ReLUs, so these are far wider than the kernels' own."""

    statistics: float
    norm: float  # Of one tensor's gradient. One that is missing is off by 1.
    direction: float  # The distance at a norm of 1. Unrelated gradients are 1.4 apart.


_LIMITS = {
    torch.bfloat16: _Limits(statistics=2e-2, norm=0.3, direction=0.7),
    torch.float16: _Limits(statistics=5e-3, norm=0.15, direction=0.4),
    torch.float32: _Limits(statistics=1e-4, norm=0.03, direction=0.1),
}
_TINY = 1e-30


class WrongResult(Exception):
    pass


class Results(NamedTuple):
    """On the host, so that they outlive their step and take none of the device's memory."""

    statistics: dict[str, Tensor]
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, step: TrainStep) -> "Results":
        """After a first step with no weight decay, a first moment is a multiple of the gradient."""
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
    """Each error beside its limit. Tensor by tensor, since a few hold most of the whole norm."""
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
    """What each gradient's errors are relative to, which is mostly its own norm.

    But a later BatchNorm can cancel a shift or a scale, and leave only rounding as its gradient.
    So a vector counts as a quarter at least of the other tensor of its layer.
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
