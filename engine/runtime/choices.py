"""The ways to compute one and the same step, among which the tuner chooses."""

from dataclasses import dataclass
from typing import Literal

import torch

from mocofast.engine.config import Config
from mocofast.kernels.batch_norm import tiles as batch_norm_tiles
from mocofast.kernels.fold import tiles as fold_tiles

STAGES = (1, 2, 3, 4)
# "ours" is the Triton kernel wherever that runs, and its torch form elsewhere.
Implementation = Literal["ours", "torch", "compiled"]


@dataclass(frozen=True, kw_only=True)
class Choices:
    fold_stage_1: bool = False
    fold_stage_2: bool = False
    fold_stage_3: bool = False
    fold_stage_4: bool = False
    key_stream: bool = False  # The key encoder runs beside the query encoder.
    batch_norm: Implementation = "ours"
    info_nce: Implementation = "ours"
    sgd: Implementation = "ours"
    batch_norm_tiles: str = batch_norm_tiles.DEFAULT_TILES
    fold_tiles: str = fold_tiles.DEFAULT_TILES

    @property
    def folded_stages(self) -> tuple[int, ...]:
        return tuple(stage for stage in STAGES if getattr(self, f"fold_stage_{stage}"))


def expected_choices(config: Config, images: int, dtype: torch.dtype, can_fold: bool) -> Choices:
    """What we expect an H100 to choose for passes of so many `images`. The tuner starts here."""
    folds = [_should_fold(config, stage, images, dtype, can_fold) for stage in STAGES]
    return Choices(
        fold_stage_1=folds[0], fold_stage_2=folds[1], fold_stage_3=folds[2], fold_stage_4=folds[3]
    )


def _should_fold(config: Config, stage: int, images: int, dtype: torch.dtype, can: bool) -> bool:
    if not config.model.has_bottlenecks or config.train.fold != "auto":
        return config.model.has_bottlenecks and config.train.fold == "always"
    stem_stride = 4 if config.model.stem == "imagenet" else 1
    pixels = (config.data.image_size // stem_stride // 2 ** (stage - 1)) ** 2
    narrow = 64 * config.model.width * 2 ** (stage - 1)
    # The fold moves small matrices for each group, and takes about 20 launches more a block.
    outweighs_the_matrices = config.moco.bn_group_size * pixels >= 8 * narrow
    outweighs_the_launches = images * pixels * 4 * narrow * dtype.itemsize >= 20e6
    # In fp32, each product takes three passes over the tensor cores.
    return can and dtype.itemsize == 2 and outweighs_the_matrices and outweighs_the_launches
