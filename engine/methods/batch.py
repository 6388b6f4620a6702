"""A step's inputs, all on the device, and their preparation while the previous step runs."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocofast.data.loader import Views
from mocofast.data.profiler_range import profiler_range
from mocofast.data.sources.unusable import Unusable
from mocofast.data.transfer import upload
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.distributed.shuffle import key_permutation, shuffle
from mocofast.engine.optim.schedule import learning_rate


class Batch(NamedTuple):
    """With the symmetric loss, both views' images are in `queries` and, swapped, in `keys`."""

    queries: Tensor  # uint8 [views * n, H, W, 3]
    keys: Tensor  # the same shape, shuffled over all ranks
    unshuffle: Tensor  # [N]: where each sample's key went
    ids: Tensor  # [n]
    step: Tensor
    lr: Tensor


class BatchMaker:
    def __init__(self, config: Config, ranks: Ranks, steps_per_epoch: int) -> None:
        self._config, self._ranks, self._steps_per_epoch = config, ranks, steps_per_epoch

    def __call__(self, views: Views, step: int) -> Batch:
        moco, train, device = self._config.moco, self._config.train, self._ranks.device
        pixels = views.pixels  # [n, 2, H, W, 3]
        keys = pixels.flip(1) if moco.symmetric else pixels[:, 1:]
        permutation = np.arange(train.batch_size)
        if moco.shuffle_bn:
            permutation = key_permutation(train.batch_size, train.seed, step)
            with profiler_range("shuffle"):
                keys = shuffle(keys, permutation, self._ranks)
        lr = learning_rate(self._config, step, self._steps_per_epoch)
        small = permutation.argsort(), views.ids, np.array(step), np.array(lr)
        return Batch(
            pixels[:, : moco.views].transpose(0, 1).flatten(0, 1).contiguous(),
            keys.transpose(0, 1).flatten(0, 1).contiguous(),
            *(upload(values, device) for values in small),
        )

    def noise(self) -> Views:
        """Random views of the right shape, for warming up and for timing."""
        count = self._config.train.batch_size // self._ranks.size
        size, device = self._config.data.image_size, self._ranks.device
        pixels = torch.randint(256, (count, 2, size, size, 3), dtype=torch.uint8, device=device)
        return Views(pixels, np.arange(count) + self._ranks.rank * count, [])

    def stream(self, views: Iterable[Views], first: int) -> Iterator[tuple[Batch, list[Unusable]]]:
        """The batch of each step from `first` on, and the unusable files that it met."""
        steps = enumerate(views, start=first)
        if self._ranks.device.type == "cuda":
            return self._stream_one_ahead(steps)
        return ((self(loaded, step), loaded.unusable) for step, loaded in steps)

    def _stream_one_ahead(
        self, steps: Iterable[tuple[int, Views]]
    ) -> Iterator[tuple[Batch, list[Unusable]]]:
        """A side stream shuffles the next batch while the current step runs.

        NCCL runs its calls in the order in which they were issued. So the next shuffle is issued
        before the current step, or it would wait for that step's last all-reduce.
        """
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        current = None
        for step, loaded in chain(steps, [(0, None)]):
            main.wait_stream(side)  # For the current batch only: the next is not queued yet.
            following = None
            if loaded is not None:
                loaded.pixels.record_stream(side)
                with torch.cuda.stream(side):
                    batch = self(loaded, step)
                for tensor in batch:
                    tensor.record_stream(main)
                following = batch, loaded.unusable
            if current is not None:
                yield current
            current = following
