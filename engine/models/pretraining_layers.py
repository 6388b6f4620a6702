"""Replacements for BatchNorm and dropout layers that make a pretraining step reproducible.

With the stock layers, a step would depend on the number of ranks or on a random generator's state.
"""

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
    """The current forward pass's settings, shared by an encoder's BatchNorm and dropout layers."""

    peers: Peers | None = None
    groups: int = 1
    # A 32-bit dropout seed for each image.
    seeds: Tensor = field(default_factory=lambda: torch.empty(0))


class GroupedBatchNorm(nn.Module):
    """A BatchNorm layer that normalises each group of consecutive samples on its own.

    It does not update running statistics. It keeps the latest batch's means and variances in
    `moments`, from which the training step updates them.
    """

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d, context: PassContext) -> None:
        super().__init__()
        self.weight, self.bias, self._epsilon = norm.weight, norm.bias, norm.eps
        self._context, self.moments = context, torch.empty(0)
        # timm's `BatchNormAct2d` includes a dropout and an activation.
        self.drop, self.act = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))

    def forward(self, x: Tensor) -> Tensor:
        groups, peers = self._context.groups, self._context.peers
        y, self.moments = grouped_batch_norm(
            x, self.weight, self.bias, groups, self._epsilon, peers
        )
        result: Tensor = self.act(self.drop(y))
        return result


class HashedDropout(nn.Module):
    """Dropout that uses no random generator, so that its masks are reproducible.

    The mask is a hash of the image's seed, the layer's number and the position within the image. It
    spans the first `dims` dimensions of the input: 1 gives stochastic depth, and None spans all.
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
    """Hash 32-bit integers with a bijection in which each input bit affects all output bits.

    Stored runs depend on this exact function.
    """
    for _ in range(2):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & _LOW_32_BITS
    return bits ^ bits >> 16


def swap_layers(
    encoder: nn.Module, context: PassContext, model: ModelConfig
) -> list[GroupedBatchNorm]:
    """Replace the encoder's BatchNorm and dropout layers with grouped and hashed ones, in place.

    Return the new BatchNorm layers, in the order of the old ones. The backbone's BatchNorm layers
    are not replaced if they are frozen, or if the fused ResNet pass computes them.
    """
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
    # The class is matched by name, because timm is imported only when it is used.
    if type(module).__name__ == "DropPath":
        options = vars(module)
        return HashedDropout(options["drop_prob"], 1, options["scale_by_keep"], layer, context)
    return None
