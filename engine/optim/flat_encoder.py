"""An encoder whose weights are views of flat buffers, so that one pass updates them all."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.models.normalize import Normalize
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
    """`weights` holds all parameters in fp32, and the optimizer updates it.

    In mixed precision, `copy` holds them in 16 bits, and convolutions and the head compute with
    that. As a BatchNorm module does, the encoder keeps the statistics of its latest batch.
    """

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, trained: bool) -> None:
        # Copy the modules only, since their tensors are about to be replaced.
        shared_tensors = {id(t): t for t in (*encoder.parameters(), *encoder.buffers())}
        self._encoder = deepcopy(encoder, memo=shared_tensors)
        self._runtime, self._group_size = runtime, config.moco.bn_group_size
        self._normalize = Normalize(
            config.augment.mean, config.augment.std, runtime.dtype, runtime.device
        )
        norms = {n: m for n, m in encoder.named_modules() if isinstance(m, nn.BatchNorm2d)}

        self.slots, length = _lay_out(encoder, set(norms))
        self.weights = torch.zeros(length, dtype=runtime.weights_dtype, device=runtime.device)
        for slot in self.slots:
            slot.view(self.weights).copy_(encoder.get_parameter(slot.name).detach())
        self.copy = self.weights.to(runtime.dtype) if runtime.dtype != self.weights.dtype else None
        self.parameters = [self._replace_parameter(slot, trained) for slot in self.slots]

        # In the order of `GroupedNorm.statistics`: all means, and then all variances.
        statistics = {
            f"{name}.{kind}": norm.get_buffer(kind)
            for kind in ("running_mean", "running_var")
            for name, norm in norms.items()
        }
        self.running_statistics = torch.cat(list(statistics.values())).to(self.weights)
        self.batch_statistics = torch.zeros_like(self.running_statistics)
        views = self.running_statistics.split([len(values) for values in statistics.values()])
        self._named_statistics = dict(zip(statistics, views, strict=True))

    def _replace_parameter(self, slot: Slot, trained: bool) -> nn.Parameter:
        flat = self.weights if slot.is_norm or self.copy is None else self.copy
        parameter = nn.Parameter(slot.view(flat), requires_grad=trained)
        module, _, attribute = slot.name.rpartition(".")
        setattr(self._encoder.get_submodule(module), attribute, parameter)
        return parameter

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 `[N, H, W, 3]` to unit vectors `[N, C]`."""
        images = self._normalize(pixels)
        choices = self._runtime.choices
        norm = GroupedNorm(
            group_size=self._group_size,
            kernels=self._runtime.kernels,
            compiled=choices.batch_norm == "compiled",
            tiles=choices.batch_norm_tiles,
            folded_stages=choices.folded_stages,
            fold_tiles=choices.fold_tiles,
        )
        with self._runtime.autocast():
            output = self._encoder(images, norm)
        self.batch_statistics = norm.statistics()
        return F.normalize(output.to(self.weights.dtype), dim=1)

    def named_views(self, flat: Tensor) -> dict[str, Tensor]:
        return {slot.name: slot.view(flat) for slot in self.slots}

    def tensors(self) -> dict[str, Tensor]:
        """Live views of the fp32 weights and running statistics."""
        return self.named_views(self.weights) | self._named_statistics

    def refresh_copy(self) -> None:
        if self.copy is not None:
            self.copy.copy_(self.weights)


def _lay_out(encoder: Encoder, norms: set[str]) -> tuple[list[Slot], int]:
    """In the order in which gradients arrive, with BatchNorm's small vectors last."""
    last_layer_first = list(encoder.named_parameters())[::-1]
    is_norm = {name: name.rpartition(".")[0] in norms for name, _ in last_layer_first}
    slots, length = [], 0
    for name, parameter in sorted(last_layer_first, key=lambda entry: is_norm[entry[0]]):
        slots.append(Slot(name, parameter.shape, length, is_norm[name]))
        length += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
    return slots, length
