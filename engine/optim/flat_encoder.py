"""An encoder whose weights are views of flat buffers, so that one pass updates them all."""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder, Normalize
from mocofast.engine.runtime.plan import Runtime

_ALIGNMENT = 64  # Elements. Keeps every view fit for 128-bit loads.


class Slot(NamedTuple):
    """A parameter's place in a flat buffer. Convolution weights lie there channels-last."""

    name: str
    shape: torch.Size
    start: int
    is_norm: bool

    def view(self, flat: Tensor) -> Tensor:
        values = flat[self.start : self.start + self.shape.numel()]
        if len(self.shape) != 4:
            return values.view(self.shape)
        out_channels, in_channels, height, width = self.shape
        return values.view(out_channels, height, width, in_channels).permute(0, 3, 1, 2)


class FlatEncoder:
    """`weights` are the fp32 masters. Convolutions and the head compute with `copy`, if any."""

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, trained: bool) -> None:
        # Copy the modules only, since their tensors are about to be replaced.
        encoder = deepcopy(encoder, {id(t): t for t in (*encoder.parameters(), *encoder.buffers())})
        self._encoder, self._runtime = encoder, runtime
        self._group_size = config.moco.bn_group_size
        self._normalize = Normalize(
            config.augment.mean, config.augment.std, runtime.dtype, runtime.device
        )
        norms = {n: m for n, m in encoder.named_modules() if isinstance(m, nn.BatchNorm2d)}
        self.slots, length = _lay_out(encoder, set(norms))
        self.weights = torch.zeros(length, dtype=runtime.master_dtype, device=runtime.device)
        for slot in self.slots:
            slot.view(self.weights).copy_(encoder.get_parameter(slot.name).detach())
        self.copy = self.weights.to(runtime.dtype) if runtime.dtype != self.weights.dtype else None

        self.parameters = []
        for slot in self.slots:
            flat = self.weights if slot.is_norm or self.copy is None else self.copy
            owner, _, attribute = slot.name.rpartition(".")
            self.parameters.append(nn.Parameter(slot.view(flat), requires_grad=trained))
            setattr(encoder.get_submodule(owner), attribute, self.parameters[-1])

        statistics = {
            f"{name}.{kind}": norm.get_buffer(kind)
            for kind in ("running_mean", "running_var")
            for name, norm in norms.items()
        }
        self.running = torch.cat(list(statistics.values())).to(self.weights)
        views = self.running.split([len(values) for values in statistics.values()])
        self._statistics = dict(zip(statistics, views, strict=True))
        self.moments = torch.zeros_like(self.running)

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 `[N, H, W, 3]` to unit vectors `[N, C]`. Leaves this batch's `moments`."""
        images = self._normalize(pixels)
        with self._runtime.autocast():
            output, moments = self._encoder(images, self._group_size)
        self.moments = moments.flatten()
        return F.normalize(output.to(self.weights.dtype), dim=1)

    def named_views(self, flat: Tensor) -> dict[str, Tensor]:
        return {slot.name: slot.view(flat) for slot in self.slots}

    def tensors(self) -> dict[str, Tensor]:
        """Live views of the master weights and running statistics."""
        return self.named_views(self.weights) | self._statistics

    def refresh_copy(self) -> None:
        if self.copy is not None:
            self.copy.copy_(self.weights)


def _lay_out(encoder: Encoder, norms: set[str]) -> tuple[list[Slot], int]:
    """In the order in which gradients arrive, with BatchNorm's small vectors last."""
    parameters = [
        (name, parameter.shape, name.rpartition(".")[0] in norms)
        for name, parameter in reversed(list(encoder.named_parameters()))
    ]
    slots, length = [], 0
    for name, shape, is_norm in sorted(parameters, key=lambda entry: entry[2]):
        slots.append(Slot(name, shape, length, is_norm))
        length += -(-shape.numel() // _ALIGNMENT) * _ALIGNMENT
    return slots, length
