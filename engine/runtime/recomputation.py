"""A backbone whose activations would not fit computes them again in the backward pass.

Micro-batches would split the BN groups of v3's heads. But a backbone with frozen BatchNorm, or
with none, takes each image on its own. So it alone can run in parts, and the step stays the same.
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

# Of the device's memory: what a whole pass may keep, and else what a part keeps.
# On a CPU, the heap's gaps add about half as much again.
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
    # Equal parts, so that a compiled backbone meets one shape.
    counts = [count for count in range(1, images + 1) if images % count == 0]
    part = max((count for count in counts if count * each <= _PART_SHARE * memory), default=1)
    note = (
        f"The backbone's activations would take {images * each / 1e9:.1f} GB of "
        f"{memory / 1e9:.1f}, so the backward pass computes them again, for {part} views at a time."
    )
    return replace(runtime, recomputed_views=part, notes=(*runtime.notes, note))


def _values_kept(backbone: nn.Module, channels: int, image_size: int) -> int:
    """For one image's backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone(torch.zeros(1, channels, image_size, image_size))
    for weight in backbone.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) // 4
