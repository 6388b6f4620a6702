"""Shuffle-BN's exchange of key images. Run it under `torchrun` to cross ranks."""

import pytest
import torch

from mocofast.bench.suites.meter import CONTENDERS, Case, Meter
from mocofast.data.transfer import upload
from mocofast.engine.distributed.shuffle import key_permutation, shuffle

_IMAGES_PER_RANK = 32


@pytest.mark.parametrize("contender", CONTENDERS)
def bench_shuffle(meter: Meter, contender: str) -> None:
    """Both baselines all-gather the whole batch: the paper's in fp32, the tuned one in uint8."""
    ranks, side = meter.runtime.ranks, meter.size(224, 224, 64)
    dtype = torch.float32 if contender == "paper" else torch.uint8
    images = torch.randint(256, (_IMAGES_PER_RANK, side, side, 3), device=meter.device).to(dtype)
    permutation = key_permutation(_IMAGES_PER_RANK * ranks.size, seed=0, step=0)

    def work() -> torch.Tensor:
        if contender == "ours":
            return shuffle(images, permutation, ranks)
        mine = permutation[ranks.share(len(permutation))]
        return ranks.gather(images)[upload(mine, meter.device)]

    name = f"{ranks.size} x {_IMAGES_PER_RANK} images of {side} px"
    meter.time(Case("shuffle", name, min_bytes=2 * images.numel()), contender, work)
