"""The alternative implementations of the same training step, among which the tuner chooses.

To "fold" a ResNet stage is to compute each bottleneck's last convolution, BatchNorm, shortcut and
ReLU as one operation. See `kernels/fold`.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from mocofast.engine.config import Config
from mocofast.engine.models.stem import StemLayout
from mocofast.engine.runtime.passes import Pass, backbone_passes
from mocofast.kernels.batch_norm import tiles as batch_norm_tiles

STAGES = (1, 2, 3, 4)
# The fewest pixels in a BatchNorm group that a fold accepts. With fewer, its terms cancel so nearly
# that it loses accuracy.
LEAST_FOLDED_ROWS = 8
# "ours" is our Triton kernel wherever that runs, and its reference implementation elsewhere.
Implementation = Literal["ours", "torch", "compiled"]


@dataclass(frozen=True, kw_only=True)
class Choices:
    fold_stage_1: bool = False
    fold_stage_2: bool = False
    fold_stage_3: bool = False
    fold_stage_4: bool = False
    key_stream: bool = False  # The key encoder runs on its own CUDA stream.
    gradient_stream: bool = False  # The weights' gradients get their own CUDA stream.
    stem: StemLayout = "plain"
    batch_norm: Implementation = "ours"
    info_nce: Implementation = "ours"
    optimizer: Implementation = "ours"
    # How a backbone runs if it does not take the fused ResNet pass.
    backbone: Literal["torch", "compiled"] = "torch"
    teacher: Literal["torch", "compiled"] = "torch"  # How a teacher runs inside the step.
    batch_norm_tiles: str = batch_norm_tiles.DEFAULT_TILES

    def __post_init__(self) -> None:
        """Raise `ValueError` for an unknown value, since the choices may come from a file."""
        implementations = {self.batch_norm, self.info_nce, self.optimizer}
        known = implementations <= set(get_args(Implementation))
        known &= {self.backbone, self.teacher} <= {"torch", "compiled"}
        known &= self.stem in get_args(StemLayout)
        if not (known and self.batch_norm_tiles in batch_norm_tiles.TILE_SHAPES):
            raise ValueError(f"no such choices: {self}")

    @property
    def folded_stages(self) -> tuple[int, ...]:
        return tuple(stage for stage in STAGES if getattr(self, f"fold_stage_{stage}"))

    def with_folded_stages(self, stages: Container[int]) -> "Choices":
        folds: dict[str, Any] = {f"fold_stage_{stage}": stage in stages for stage in STAGES}
        return replace(self, **folds)

    def describe(self) -> str:
        """Return a line for the user that lists the choices which differ from the defaults."""
        stages = ", ".join(map(str, self.folded_stages))
        changes = [f"BN folded in stages {stages}"] if stages else []
        plain = vars(Choices().with_folded_stages(self.folded_stages))
        changes += [f"{name} = {v}" for name, v in vars(self).items() if v != plain[name]]
        return "; ".join(changes) or "nothing folded"


STOCK_TORCH = Choices(batch_norm="torch", info_nce="torch", optimizer="torch")


def side_streams(config: Config, ranks: int, cuda_graph: bool) -> list[str]:
    """Return the names of the extra CUDA streams, as fields of `Choices`, that this run can use.

    Without a CUDA graph there are none, since an eager step waits for the host anyway.
    """
    # BatchNorm across ranks makes collective calls, which must stay in one order.
    if not cuda_graph or config.groups_span(ranks):
        return []
    usable = {
        "key_stream": config.moco.method.keys_from == "momentum encoder",
        # With several passes, autograd would sum a weight's gradients while they are computed.
        "gradient_stream": config.model.is_fused and len(config.moco.method.views) == 1,
    }
    return [name for name in usable if usable[name]]


def expected_folds(config: Config, ranks: int, dtype: torch.dtype, can_fold: bool) -> list[int]:
    """Return the ResNet stages in which folding BatchNorm is expected to be faster on an H100.

    The tuner starts from these. With `train.fold=always`, they are all stages that can be folded.
    """
    stages, queries = foldable_stages(config, ranks), backbone_passes(config, ranks)[0]
    if config.train.fold == "always":
        return stages
    return [s for s in stages if can_fold and _fold_should_pay(config, queries, s, dtype)]


def foldable_stages(config: Config, ranks: int) -> list[int]:
    can_fold = config.model.is_fused and config.model.has_bottlenecks
    can_fold &= not config.moco.method.dense  # A folded stage does not store its feature map.
    if config.train.fold == "never" or not can_fold or config.groups_span(ranks):
        return []
    passes = backbone_passes(config, ranks)
    rows = {s: min(each.group_size * _pixels(config, each, s) for each in passes) for s in STAGES}
    return [stage for stage in STAGES if rows[stage] >= LEAST_FOLDED_ROWS]


def _pixels(config: Config, shapes: Pass, stage: int) -> int:
    """Return the number of pixels in one image's feature map at the output of a ResNet stage."""
    stem_stride = 4 if config.model.stem == "imagenet" else 1
    return math.ceil(shapes.size / (stem_stride << (stage - 1))) ** 2


def _fold_should_pay(config: Config, shapes: Pass, stage: int, dtype: torch.dtype) -> bool:
    pixels = _pixels(config, shapes, stage)
    narrow = 64 * config.model.width * (1 << (stage - 1))
    # The fold moves small matrices for each BatchNorm group, and takes about 10 more kernel
    # launches for each block.
    outweighs_the_matrices = shapes.group_size * pixels >= 8 * narrow
    outweighs_the_launches = shapes.images * pixels * 4 * narrow * dtype.itemsize >= 20e6
    # In fp32, each product takes three passes over the tensor cores.
    return dtype.itemsize == 2 and outweighs_the_matrices and outweighs_the_launches
