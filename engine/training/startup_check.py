"""Before the first step on a GPU: every kernel call that the run will make, checked once."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.hardware import Hardware, tune_process
from mocofast.engine.runtime.plan import Runtime, plan_runtime, without_faulty_kernels
from mocofast.kernels.check_cases import (
    BatchNormCase,
    Case,
    ColorCase,
    CropCase,
    InfoNceCase,
    SgdCase,
)


def checked_runtime(config: Config, ranks: Ranks) -> Runtime:
    """The fastest runtime whose kernels pass on every rank. It also tunes this process."""
    runtime = plan_runtime(config, ranks, Hardware.of(ranks.device))
    if ranks.device.type == "cuda" and runtime.kernels:
        runtime = without_faulty_kernels(runtime, training_cases(config, runtime), config)
    tune_process(ranks.device, runtime.dtype)
    return runtime


def training_cases(config: Config, runtime: Runtime) -> list[Case]:
    moco, dtype, size = config.moco, runtime.dtype, config.data.image_size
    queries = moco.views * config.train.batch_size // runtime.ranks.size
    has_key_encoder = moco.mechanism == "moco"

    # End-to-end passes the queries and the keys through one encoder together.
    images = 2 * queries if moco.mechanism == "end_to_end" else queries
    layers = _batch_norm_cases(config, images, dtype)
    cases: list[Case] = [ColorCase(size), CropCase(size), *layers]
    if has_key_encoder:
        cases += [replace(layer, consumers=0) for layer in layers]
    if moco.mechanism != "end_to_end":
        cases += [
            InfoNceCase(queries=queries, negatives=moco.queue_size, dim=moco.dim, dtype=dtype)
        ]
    for finite in (True, False):
        cases += [SgdCase(dtype=dtype, has_key_encoder=has_key_encoder, finite=finite)]
    return list(dict.fromkeys(cases))


def _batch_norm_cases(config: Config, images: int, dtype: torch.dtype) -> list[BatchNormCase]:
    """The query encoder's layers, found by a forward pass that has shapes but no values."""
    cases: list[BatchNormCase] = []

    def note_layer(
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
    ) -> tuple[Tensor, Tensor]:
        # The stem's output, and each block's, feeds the next block and that block's shortcut.
        feeds_a_block = not cases or shortcut is not None
        case = BatchNormCase(
            shape=tuple(x.shape),
            dtype=dtype,
            group_size=config.moco.bn_group_size,
            shortcut="none",
            pool=pool,
            consumers=2 if feeds_a_block else 1,
        )
        if shortcut is not None:
            case = replace(case, shortcut="identity" if shortcut_norm is None else "projection")
        cases.append(case)
        y = x[:, :, ::2, ::2] if pool else x
        return y, y

    size = config.data.image_size
    with torch.device("meta"), torch.no_grad():
        encoder = Encoder(config.model, config.moco.dim)
        encoder(torch.empty(images, 3, size, size), note_layer)
    cases[-1] = replace(cases[-1], consumers=1)  # The last block feeds only the head.
    return cases
