"""Features of unaugmented images: every usable image exactly once, over all ranks."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mocofast.data.loader import Loader, Views
from mocofast.data.sampling.sampler import Plan, centre_crop_plan
from mocofast.data.sources.index import Index, open_index
from mocofast.data.sources.unusable import UnusableTally
from mocofast.data.survey import check_dataset
from mocofast.engine.config import Config
from mocofast.engine.console import track
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_loader
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime
from mocofast.errors import UsageError
from mocofast.signals import ShouldStop, Stopped

log = logging.getLogger(__name__)


class Outputs(NamedTuple):
    """One rank's share, on the host."""

    values: Tensor
    ids: Tensor

    def gathered(self, ranks: Ranks) -> "Outputs":
        """All ranks' shares, in the dataset's order."""
        if not ranks.connected:
            return self
        # Clones, since pickling a slice sends all of its storage.
        shares = ranks.gather_objects((self.values.clone(), self.ids.clone()))
        return Outputs(*(torch.cat(parts) for parts in zip(*shares, strict=True)))


class ImageSet:
    """A dataset, or some of its `samples`, as an encoder of this config sees it."""

    def __init__(self, loader: Loader, config: Config, runtime: Runtime) -> None:
        self.loader, self.index = loader, loader.index
        self.samples = torch.arange(len(self.index))
        self._class_numbers = np.arange(len(self.index.classes))
        self.config, self.runtime = config, runtime
        self.normalize = Normalize(
            config.augment.mean, config.augment.std, runtime.dtype, runtime.device
        )
        self._tally = UnusableTally(self.index, config.data.max_unusable)

    @classmethod
    def open(cls, path: str, config: Config, runtime: Runtime) -> Self:
        # The other ranks then find the index in the cache.
        runtime.ranks.on_leader(lambda: check_dataset(open_index(path), config.data))
        return cls(make_loader(open_index(path), config.data, runtime), config, runtime)

    def __len__(self) -> int:
        return len(self.samples)

    def only(self, samples: Tensor) -> Self:
        """These samples of the index, with the same loader."""
        part = copy(self)
        part.samples = samples
        return part

    def usable_rows(self, views: Views) -> NDArray[np.bool_]:
        """Rows that show their own image. A stand-in would be counted under the wrong label."""
        for _, path, reason in self._tally.add(views.unusable):
            log.warning(f"{path} is unusable ({reason}), and is left out.")
        self._tally.refuse_too_many()
        return ~np.isin(views.ids, [each.sample for each in views.unusable])

    def number_classes_as(self, other: "ImageSet") -> None:
        """Match the classes by name. The other set must have all of this one's."""
        numbers = {name: number for number, name in enumerate(other.index.classes)}
        if unknown := [name for name in self.index.classes if name not in numbers]:
            raise UsageError(
                f"{self.index.source} has classes that {other.index.source} lacks: {unknown[:10]}. "
                f"That has {other.index.classes[:10]}. Give the classes the same names in both."
            )
        self._class_numbers = np.array([numbers[name] for name in self.index.classes])

    def labels(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._class_numbers[self.index.labels[ids.numpy()]])

    def _centre_crops(self, description: str, should_stop: ShouldStop | None) -> Iterator[Views]:
        ranks = self.runtime.ranks
        ids = self.samples[ranks.share(len(self))].numpy()
        batch = max(1, self.config.train.batch_size // ranks.size)
        batches = [ids[start : start + batch] for start in range(0, len(ids), batch)]
        plan_of: Callable[[Any], Plan] = partial(
            centre_crop_plan, share=self.config.data.centre_crop_share
        )
        # Shares differ by an image, and all ranks must ask each other equally often.
        shared_rounds = len(self) // ranks.size // batch
        with closing(self.loader.stream(plan_of, batches, should_stop)) as stream:
            for number, views in enumerate(track(stream, description, len(batches), ranks.leads)):
                if should_stop and number < shared_rounds and ranks.any(should_stop()):
                    raise Stopped
                yield views

    @torch.no_grad()
    def run(
        self, model: nn.Module, description: str, should_stop: ShouldStop | None = None
    ) -> Outputs:
        """`model`'s fp32 output for this rank's share. Raises `Stopped` if any rank should stop."""
        with self.runtime.autocast():
            size = self.config.data.image_size
            blank = torch.zeros((1, size, size, 3), dtype=torch.uint8, device=self.runtime.device)
            width = model(self.normalize(blank)).shape[1]
        capacity, filled = math.ceil(len(self) / self.runtime.ranks.size), 0
        values, ids = torch.empty(capacity, width), torch.empty(capacity, dtype=torch.int64)
        for views in self._centre_crops(description, should_stop):
            usable = self.usable_rows(views)
            with self.runtime.autocast():
                output = model(self.normalize(views.pixels[:, 0]))
            end = filled + int(usable.sum())
            values[filled:end] = output.cpu()[usable]
            ids[filled:end] = torch.from_numpy(views.ids[usable])
            filled = end
        return Outputs(values[:filled], ids[:filled])


def labelled_pair(
    train: str, val: str, config: Config, runtime: Runtime
) -> tuple[ImageSet, ImageSet]:
    """Both number their classes as the training set does."""
    known, asked = ImageSet.open(train, config, runtime), ImageSet.open(val, config, runtime)
    for images in (known, asked):
        _require_labels(images.index)
    if len(known.index.classes) == 1:
        raise UsageError(
            f"All images of {train} have the one class {known.index.classes[0]!r}, so any model "
            "would score 100%. Give the folder that holds the class folders, or a list with labels."
        )
    asked.number_classes_as(known)
    return known, asked


def _require_labels(index: Index) -> None:
    unlabelled = np.flatnonzero(index.labels < 0)
    if len(unlabelled):
        raise UsageError(
            f"{len(unlabelled)} images of {index.source} have no class, such as "
            f"{index.name(unlabelled[0])}. Put each image in a folder named after its class, "
            "or give a list with a label for each."
        )
