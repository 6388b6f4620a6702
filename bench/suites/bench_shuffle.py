"""A benchmark of Shuffle-BN's exchange of key images. Run it under `torchrun` to use many ranks."""

import pytest
import torch

from mocofast.bench.suites.meter import Case, Meter, at_sizes
from mocofast.data.transfer import upload
from mocofast.engine.distributed.shuffle import key_permutation, shuffle


@pytest.mark.parametrize("contender", ["ours", "eager", "paper"])
@at_sizes("N H", gpu=[(32, 224)], quick=[(32, 64)])
def bench_shuffle(meter: Meter, contender: str) -> None:
    """Time our shuffle of the key images between ranks, or a baseline's.

    Both baselines all-gather the whole batch: "paper" in fp32, and "eager" in uint8.
    """
    ranks, count, side = meter.runtime.ranks, meter.sizes["N"], meter.sizes["H"]
    dtype = torch.float32 if contender == "paper" else torch.uint8
    images = torch.randint(256, (count, side, side, 3), device=meter.device).to(dtype)
    permutation = key_permutation(count * ranks.size, seed=0, step=0)

    def work() -> torch.Tensor:
        if contender == "ours":
            return shuffle(images, permutation, ranks)
        mine = permutation[ranks.share(len(permutation))]
        return ranks.gather(images)[upload(mine, meter.device)]

    name = f"{ranks.size} x {count} images of {side} px"
    meter.time(Case("shuffle", name, min_bytes=2 * images.numel()), contender, work)
