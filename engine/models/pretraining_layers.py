"""Stand-ins for the layers that would make a step depend on the ranks or on a generator's state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mocofast.engine.config import ModelConfig
from mocofast.kernels.batch_norm.general import grouped_batch_norm
from mocofast.kernels.batch_norm.peers import Peers

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_LOW_32_BITS = 0xFFFFFFFF


@dataclass
class PassContext:
    """What the stand-ins of one encoder must know of the pass that is running."""

    peers: Peers | None = None
    groups: int = 1
    seeds: Tensor = field(default_factory=lambda: torch.empty(0))  # 32 bits for each image


class GroupedBatchNorm(nn.Module):
    """It leaves the running statistics to the step, and keeps its latest `moments` for that."""

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d, context: PassContext) -> None:
        super().__init__()
        self.weight, self.bias, self._epsilon = norm.weight, norm.bias, norm.eps
        self._context, self.moments = context, torch.empty(0)
        # timm's `BatchNormAct2d` includes these two.
        self.drop, self.act = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))

    def forward(self, x: Tensor) -> Tensor:
        groups, peers = self._context.groups, self._context.peers
        y, self.moments = grouped_batch_norm(
            x, self.weight, self.bias, groups, self._epsilon, peers
        )
        result: Tensor = self.act(self.drop(y))
        return result


class HashedDropout(nn.Module):
    """Its mask is a hash of the image's seed, the layer's number and the place in the image.

    The mask spans the first `dims` dimensions of the input: 1 gives stochastic depth.
    """

    def __init__(
        self, p: float, dims: int | None, rescales: bool, layer: int, context: PassContext
    ) -> None:
        super().__init__()
        self.p, self._dims, self._layer, self._context = p, dims, layer, context
        self._scale = 1 / (1 - p) if rescales and p < 1 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        shape, seeds = x.shape[: self._dims], self._context.seeds
        # The first dimension may hold several rows for each image, such as its windows.
        places = torch.arange(shape.numel() // len(seeds), device=x.device)
        draws = _mix(_mix(seeds ^ self._layer)[:, None] ^ _mix(places))
        kept = (draws >= round(self.p * 2**32)).view(*shape, *[1] * (x.ndim - len(shape)))
        return x * kept * self._scale


def _mix(bits: Tensor) -> Tensor:
    """A bijection of 32-bit numbers, in which each bit affects all. Stored runs depend on it."""
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & _LOW_32_BITS
    return bits ^ bits >> 16


def swap_layers(
    encoder: nn.Module, context: PassContext, model: ModelConfig
) -> list[GroupedBatchNorm]:
    """Returns the new BatchNorm layers, in the order of the old ones."""
    norms = []
    for number, (name, module) in enumerate(list(encoder.named_modules())):
        in_backbone = name.startswith("backbone.")
        if isinstance(module, BATCH_NORMS) and in_backbone and model.freeze_bn:
            module.training = False
        elif isinstance(module, BATCH_NORMS) and not (in_backbone and model.is_fused):
            norms.append(GroupedBatchNorm(module, context))
            encoder.set_submodule(name, norms[-1])
        elif dropout := _hashed(module, number, context):
            encoder.set_submodule(name, dropout)
    return norms


def _hashed(module: nn.Module, layer: int, context: PassContext) -> HashedDropout | None:
    if isinstance(module, nn.Dropout | nn.Dropout2d) and module.p:
        dims = 2 if isinstance(module, nn.Dropout2d) else None
        return HashedDropout(module.p, dims, True, layer, context)
    if type(module).__name__ == "DropPath":  # timm's, which is imported only when it is used.
        options = vars(module)
        return HashedDropout(options["drop_prob"], 1, options["scale_by_keep"], layer, context)
    return None
