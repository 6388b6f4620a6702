"""Listing every kernel call that a run will make, as test cases for the kernels' start-up check."""

from dataclasses import dataclass, replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from mocofast.engine.config import Config
from mocofast.engine.inputs import view_groups
from mocofast.engine.models.encoder import make_heads
from mocofast.engine.models.resnet import ResNet, shortcut_stride
from mocofast.engine.runtime.passes import Pass, backbone_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.check_cases import (
    OPTIMIZER_CASES,
    BatchNormCase,
    Case,
    ColorCase,
    CropCase,
    FoldCase,
    InfoNceCase,
    MuonPackingCase,
)

_KNOWN_SPLITS = 200  # This is more partial sums than the merging kernel adds up at once.


def training_cases(config: Config, runtime: Runtime) -> list[Case]:
    moco, dtype, channels = config.moco, runtime.dtype, config.data.channels
    passes = backbone_passes(config, runtime.ranks.size)
    cases: list[Case] = []
    for group in view_groups(config):
        cases += [ColorCase(group.size, channels), CropCase(group.size, group.is_bicubic, channels)]
    cases.append(CropCase(config.data.image_size, False, channels))  # For the kNN measurements.
    if teacher_size := config.model.teacher_size:
        cases.append(CropCase(teacher_size, True, channels))
    for shapes in passes:
        cases += _layer_cases(config, runtime, shapes)
    for shapes in passes:
        if moco.stores_negatives and shapes.is_trained:
            sizes = {"queries": shapes.images, "negatives": moco.queue_size, "dim": moco.dim}
            cases += [InfoNceCase(**sizes, dtype=dtype, has_groups=bool(config.data.group_column))]
    # The key encoder has no predictor, so a predictor's weights get no momentum update.
    has_key_encoder = moco.method.keys_from == "momentum encoder"
    spans = {has_key_encoder, has_key_encoder and not _has_predictor(config)}
    for has_key, finite in product(sorted(spans), (True, False)):
        case = OPTIMIZER_CASES[config.optim.name]
        cases += [case(dtype=dtype, has_key_encoder=has_key, finite=finite)]
    if config.optim.name == "muon":
        cases.append(MuonPackingCase(dtype))
    return list(dict.fromkeys(cases))


def _has_predictor(config: Config) -> bool:
    with torch.device("meta"):
        return make_heads(config, width=8)[1] is not None


def _layer_cases(config: Config, runtime: Runtime, shapes: Pass) -> list[Case]:
    model, (images, size, group_size, training) = config.model, shapes
    if not (model.is_fused and model.resnet):
        return []
    recorder = _LayerRecorder(config, runtime, group_size, training)
    with torch.device("meta"), torch.no_grad():
        ResNet(model.resnet, model.stem).forward_fused(torch.empty(images, 3, size, size), recorder)
    return recorder.finished_cases()


@dataclass
class _LayerRecorder:
    """A stand-in for `FusedNorm` that records a test case for each kernel call of a ResNet.

    It is used in a forward pass on the meta device, where tensors have shapes but no values.
    """

    config: Config
    runtime: Runtime
    group_size: int
    training: bool

    def __post_init__(self) -> None:
        self.folded_stages = self.runtime.choices.folded_stages
        self._cases: list[BatchNormCase | FoldCase] = []

    def __call__(
        self,
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
        known_sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # The stem's output, and each block's, feeds the next block and that block's shortcut.
        consumers = 2 if not self._cases or shortcut is not None else 1
        case = BatchNormCase(
            shape=tuple(x.shape),
            dtype=self.runtime.dtype,
            group_size=self.group_size,
            synchronised=self.config.groups_span(self.runtime.ranks.size),
            shortcut="none",
            pool=pool,
            consumers=consumers if self.training else 0,
            known_splits=None if known_sums is None else known_sums.shape[1],
            tiles=self.runtime.choices.batch_norm_tiles,
        )
        if shortcut is not None:
            case = replace(case, shortcut="identity" if shortcut_norm is None else "projection")
        self._cases.append(case)
        y = x[:, :, ::2, ::2] if pool else x
        return y, y

    def convolve(self, x: Tensor, conv: nn.Conv2d, stride: int | None = None) -> Tensor:
        return F.conv2d(x, conv.weight, None, stride or conv.stride, conv.padding)

    def fold(
        self, x: Tensor, skip: Tensor, block: Bottleneck, next_block: Bottleneck | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        case = FoldCase(
            shape=tuple(x.shape),
            width=block.conv3.out_channels,
            shortcut_shape=tuple(skip.shape),
            projection_stride=None if block.downsample is None else shortcut_stride(skip, x),
            next_width=None if next_block is None else next_block.conv1.out_channels,
            halve=next_block is not None and next_block.stride == 2,
            dtype=self.runtime.dtype,
            group_size=self.group_size,
            training=self.training,
        )
        self._cases.append(case)
        y = block.conv3(x)
        if next_block is None:
            return y, y, None
        # `__call__` reads only the number of partial sums, which need not be the real one.
        sums = torch.empty(0, _KNOWN_SPLITS) if "fold" in self.runtime.kernels else None
        return next_block.conv1(y), y[:, :, ::2, ::2] if case.halve else y, sums

    def finished_cases(self) -> list[Case]:
        *earlier, last = self._cases
        if isinstance(last, BatchNormCase) and self.training:
            last = replace(last, consumers=1)  # The last block feeds only the head.
        return [*earlier, last]
