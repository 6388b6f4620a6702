"""Activation checkpointing, for a backbone whose activations would not fit in memory.

Micro-batches would split the BatchNorm groups of MoCo v3's heads. But a backbone with frozen
BatchNorm, or with none, treats each image on its own. So the backbone alone can run in parts that
the backward pass computes again, and the step's result stays the same.
"""

import os
from dataclasses import replace

import torch
from torch import Tensor, nn

from mocofast.data.cache.room import memory_of
from mocofast.engine.config import Config
from mocofast.engine.models.backbones import make_backbone
from mocofast.engine.models.pretraining_layers import BATCH_NORMS
from mocofast.engine.runtime.passes import backbone_passes
from mocofast.engine.runtime.plan import Runtime

# The shares of the device's memory that activations may take: those of a whole pass, or else those
# of each recomputed part. On a CPU, heap fragmentation adds about half as much again.
_WHOLE_SHARE, _PART_SHARE = {"cuda": 0.7, "cpu": 0.5}, 0.15


def with_recomputation(runtime: Runtime, config: Config) -> Runtime:
    if config.model.is_fused:
        return runtime
    with torch.random.fork_rng(devices=[]):
        backbone = make_backbone(config).eval()
    if not config.model.freeze_bn and any(isinstance(m, BATCH_NORMS) for m in backbone.modules()):
        return runtime
    memory = memory_of(runtime.device)
    if runtime.device.type == "cpu":
        memory //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    images, size, _, _ = backbone_passes(config, runtime.ranks.size)[0]
    each = _values_kept(backbone, config.data.channels, size) * runtime.dtype.itemsize
    if images * each <= _WHOLE_SHARE[runtime.device.type] * memory:
        return runtime
    # The parts are equal, so that a compiled backbone sees only one shape.
    counts = [count for count in range(1, images + 1) if images % count == 0]
    part = max((count for count in counts if count * each <= _PART_SHARE * memory), default=1)
    note = (
        f"The backbone's activations would take {images * each / 1e9:.1f} GB of "
        f"{memory / 1e9:.1f}, so the backward pass computes them again, for {part} views at a time."
    )
    return replace(runtime, recomputed_views=part, notes=(*runtime.notes, note))


def _values_kept(backbone: nn.Module, channels: int, image_size: int) -> int:
    """Return how many activation values autograd saves for the backward pass of one image."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone(torch.zeros(1, channels, image_size, image_size))
    for weight in backbone.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) // 4
