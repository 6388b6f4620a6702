"""A training step's inputs on the device, and their preparation while the previous step runs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocofast.data.loader import Views
from mocofast.data.profiler_range import profiler_range
from mocofast.data.randomness import Ints, Purpose, hash64
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.distributed.shuffle import key_permutation, shuffle
from mocofast.engine.optim.schedule import rates
from mocofast.engine.teacher.target_file import TargetFile


class Batch(NamedTuple):
    """All inputs of one training step on one rank, as tensors on the device.

    In the shapes, n counts this rank's images and N all ranks'. With the symmetric loss, `queries`
    holds both views of each image, and `keys` holds them in swapped order.
    """

    queries: Tensor  # uint8 [views * n, H, W, channels]
    keys: Tensor  # Shaped as `queries`, and shuffled over all ranks. Empty if there are no keys.
    unshuffle: Tensor  # [N]: the position to which the shuffle moved each image's key view
    ids: Tensor  # [n]: each image's number in the dataset
    step: Tensor
    rates: Tensor  # The fields of `schedule.Rates`.
    dropout_seeds: Tensor  # [2, views * n]: the seeds of the queries, then those of the keys
    # [n]: each image's group of related images, or a negative number if it has none. Empty with no
    # `data.group_column`.
    group_ids: Tensor
    targets: Tensor  # [n, C]: a cached teacher's features. It is empty if there is none.
    # The views of the method's further entries, such as small crops, each laid out as `queries`.
    other_views: tuple[Tensor, ...] = ()

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *self.other_views]


def _view_by_view(pixels: Tensor) -> Tensor:
    """Reorder `[n, views, H, W, channels]` into `[views * n, H, W, channels]`, view by view."""
    return pixels.transpose(0, 1).flatten(0, 1).contiguous()


class BatchMaker:
    """Turns the loader's views into a step's `Batch`, and shuffles the key views for shuffle-BN."""

    def __init__(self, config: Config, ranks: Ranks, steps_per_epoch: int) -> None:
        self._config, self._ranks, self._steps_per_epoch = config, ranks, steps_per_epoch
        self._no_groups = torch.empty(0, dtype=torch.int32, device=ranks.device)
        self._no_targets = torch.empty(0, device=ranks.device)
        # A cached teacher's features, which a real run sets. Trials and timings use made-up
        # targets.
        self.targets: TargetFile | None = None

    def __call__(self, views: Views, step: int) -> Batch:
        moco, train, device = self._config.moco, self._config.train, self._ranks.device
        pixels = views.pixels  # [n, views, H, W, channels]
        keys = pixels[:, :0]
        if moco.method.keys_from:
            keys = pixels.flip(1) if moco.views > 1 else pixels[:, -1:]
        permutation = np.arange(train.batch_size)
        if moco.shuffles:
            permutation = key_permutation(train.batch_size, train.seed, step)
            with profiler_range("shuffle"):
                keys = shuffle(keys, permutation, self._ranks)
        return Batch(
            queries=_view_by_view(pixels[:, : moco.views]),
            keys=_view_by_view(keys),
            unshuffle=upload(permutation.argsort(), device),
            ids=upload(views.ids, device),
            step=upload(np.array(step), device),
            rates=upload(np.array(rates(self._config, step, self._steps_per_epoch)), device),
            dropout_seeds=upload(self._dropout_seeds(step), device),
            group_ids=self._group_ids(views),
            targets=self._targets(views),
            other_views=tuple(map(_view_by_view, list(views.groups.values())[1:])),
        )

    def _group_ids(self, views: Views) -> Tensor:
        if views.group_ids is None:
            return self._no_groups
        return upload(views.group_ids.astype(np.int32), self._ranks.device)

    def _targets(self, views: Views) -> Tensor:
        moco = self._config.moco
        if moco.method.teacher != "cached":
            return self._no_targets
        if self.targets is None:
            places = np.ix_(views.ids + 1, np.arange(1, moco.dim + 1))
            return upload(np.sin(places[0] * places[1], dtype=np.float32), self._ranks.device)
        features = self.targets.features(views.ids)
        # The image that replaces an unusable one must not be trained on the unusable one's target.
        features[np.isin(views.ids, [each.sample for each in views.unusable])] = 0
        return upload(features, self._ranks.device)

    def _dropout_seeds(self, step: int) -> Ints:
        """Return a 32-bit dropout seed for each query and key view of this rank: `[2, views * n]`.

        A seed depends on the view's position in the global batch, and not on the number of ranks.
        """
        train, views = self._config.train, self._config.moco.views
        slots = np.arange(train.batch_size)[self._ranks.share(train.batch_size)]
        grid = np.ix_(np.arange(2), np.arange(views), slots)
        bits = hash64(Purpose.DROPOUT, train.seed, step, *grid) >> np.uint64(32)
        return bits.astype(np.int64).reshape(2, -1)

    def random_views(self, size: int | None = None) -> Views:
        """Return this rank's share of a batch of noise images, for warming up and for timing.

        `size` is their resolution, and is by default the run's final one.
        """
        count = self._config.train.batch_size // self._ranks.size
        size, device = size or self._config.view_size, self._ranks.device
        entries, groups = self._config.moco.method.views.items(), {}
        for (name, crops), side in zip(entries, self._config.crop_sizes(size), strict=True):
            shape = count, crops.count, side, side, self._config.data.channels
            groups[name] = torch.randint(256, shape, dtype=torch.uint8, device=device)
        ids = np.arange(count) + self._ranks.rank * count
        has_partners = self._config.data.group_column and self._config.moco.pairs_views
        return Views(groups, ids, [], ids // 2 if has_partners else None)

    def stream(self, views: Iterable[Views], first: int) -> Iterator[tuple[Batch, list[Unusable]]]:
        """Yield each step's `Batch`, from step `first` on, with the unusable files found in it."""
        steps = enumerate(views, start=first)
        if self._ranks.device.type == "cuda":
            return self._stream_one_ahead(steps)
        return ((self(loaded, step), loaded.unusable) for step, loaded in steps)

    def _stream_one_ahead(
        self, steps: Iterable[tuple[int, Views]]
    ) -> Iterator[tuple[Batch, list[Unusable]]]:
        """Yield each step's batch, while a side CUDA stream prepares and shuffles the next one.

        NCCL runs its calls in the order in which they were issued. So the next shuffle is issued
        before the current step, or it would wait for that step's last all-reduce.
        """
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        current = None
        for step, loaded in steps:
            main.wait_stream(side)  # This waits for the current batch. The next is not queued yet.
            loaded.record_stream(side)
            with torch.cuda.stream(side):
                following = self(loaded, step)
            for tensor in following.tensors():
                tensor.record_stream(main)
            if current is not None:
                yield current
            current = following, loaded.unusable
        if current is not None:
            main.wait_stream(side)
            yield current
