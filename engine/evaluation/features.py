"""Features of unaugmented images: every usable image exactly once, over all ranks."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocofast.console import announce, track
from mocofast.data.loader import Loader, Views
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.data.source import Source
from mocofast.data.survey import check_dataset
from mocofast.data.unusable import UnusableTally
from mocofast.engine.config import AnyConfig
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.splits import fraction_of_each_class
from mocofast.engine.inputs import Images, make_loader, open_source
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime
from mocofast.errors import UsageError
from mocofast.signals import ShouldStop, Stopped

log = logging.getLogger(__name__)

_DIGESTS_AT_ONCE = 128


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

    def __init__(
        self, loader: Loader, config: AnyConfig, runtime: Runtime, samples: Tensor | None = None
    ) -> None:
        self.loader, self.source = loader, loader.source
        self.samples = torch.arange(len(self.source)) if samples is None else samples
        self.classes = self.source.labels.classes
        self._class_numbers = np.arange(len(self.classes))
        self.config, self.runtime = config, runtime
        self.normalize = Normalize(
            config.augment.mean, config.augment.std, runtime.dtype, runtime.device
        )
        self._tally = UnusableTally(self.source, config.data.max_unusable)

    @classmethod
    def open(cls, images: Images, config: AnyConfig, runtime: Runtime) -> Self:
        source = cache(partial(open_source, images, replace(config.data, group_column="")))
        # The other ranks then find the index in the cache.
        runtime.ranks.on_leader(lambda: check_dataset(source(), config.data))
        return cls(make_loader(source(), config.data, runtime), config, runtime)

    def __len__(self) -> int:
        return len(self.samples)

    def only(self, samples: Tensor) -> Self:
        """Some of these samples, with the same loader."""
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
        numbers = {name: number for number, name in enumerate(other.classes)}
        if unknown := [name for name in self.classes if name not in numbers]:
            raise UsageError(
                f"{self.source.location} has classes that {other.source.location} lacks: "
                f"{unknown[:10]}. That has {other.classes[:10]}. Give them the same names in both."
            )
        self._class_numbers = np.array([numbers[name] for name in self.classes])

    def labels(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._class_numbers[self.source.labels[ids.numpy()]])

    @cached_property
    def identities(self) -> Tensor:
        """By sample, a digest of its bytes and its class: the same in a copy, a list or a tar."""
        ranks, identities = self.runtime.ranks, torch.zeros(len(self.source), dtype=torch.int64)
        chunks = self.samples[ranks.share(len(self))].split(_DIGESTS_AT_ONCE)
        digest, lists = partial(_digests, self.source), map(Tensor.tolist, chunks)
        with closing(map_in_processes(digest, lists, self.loader.settings.workers)) as results:
            own = torch.cat([*track(results, "reading images", len(chunks), ranks.leads)])
        identities[self.samples] = torch.cat(ranks.gather_objects(own))
        return identities

    def is_in(self, other: "ImageSet") -> Tensor:
        """For each of `samples`, whether the other set has that image too."""
        return torch.isin(self.identities[self.samples], other.identities[other.samples])

    def _centre_crops(self, description: str, should_stop: ShouldStop | None) -> Iterator[Views]:
        ranks = self.runtime.ranks
        ids = self.samples[ranks.share(len(self))].numpy()
        batch = max(1, self.config.train.batch_size // ranks.size)
        batch = min(batch, self.config.train.micro_batch_size or batch)
        batches = [ids[start : start + batch] for start in range(0, len(ids), batch)]
        data = self.config.data
        plan_of = partial(centre_crop_plan, share=data.centre_crop_share, size=data.image_size)
        # Shares differ by an image, and all ranks must ask each other equally often.
        shared_rounds = len(self) // ranks.size // batch
        with closing(self.loader.stream(plan_of, batches, should_stop)) as stream:
            for number, views in enumerate(track(stream, description, len(batches), ranks.leads)):
                if should_stop and number < shared_rounds and ranks.any(should_stop()):
                    raise Stopped
                yield views

    @torch.no_grad()
    def run(
        self,
        model: Callable[[Tensor], Tensor],
        description: str,
        should_stop: ShouldStop | None = None,
    ) -> Outputs:
        """`model`'s output for this rank's share. Raises `Stopped` if any rank should stop."""
        with self.runtime.autocast():
            size, channels = self.config.data.image_size, self.config.data.channels
            blank = torch.zeros(
                (1, size, size, channels), dtype=torch.uint8, device=self.runtime.device
            )
            example = model(self.normalize(blank))
        dtype = torch.float32 if example.is_floating_point() else example.dtype
        capacity, filled = math.ceil(len(self) / self.runtime.ranks.size), 0
        values = torch.empty(capacity, example.shape[1], dtype=dtype)
        ids = torch.empty(capacity, dtype=torch.int64)
        for views in self._centre_crops(description, should_stop):
            usable = self.usable_rows(views)
            with self.runtime.autocast():
                output = model(self.normalize(views.pixels[:, 0]))
            end = filled + int(usable.sum())
            values[filled:end] = output.cpu()[torch.from_numpy(usable)]
            ids[filled:end] = torch.from_numpy(views.ids[usable])
            filled = end
        return Outputs(values[:filled], ids[:filled])


def _digests(source: Source, samples: list[int]) -> Tensor:
    digests = []
    for sample, data in zip(samples, source.wait_for(samples), strict=True):
        digest = hashlib.sha256(data if isinstance(data, bytes) else b"")  # The loader reports it.
        digest.update(ascii(source.labels.name(sample)).encode())
        digests.append(int.from_bytes(digest.digest()[:8], signed=True))
    return torch.tensor(digests, dtype=torch.int64)


def labelled_pair(
    train: Images, val: Images, config: AnyConfig, runtime: Runtime, label_fraction: float = 1.0
) -> tuple[ImageSet, ImageSet]:
    """Both number their classes as the training set does."""
    known, asked = ImageSet.open(train, config, runtime), ImageSet.open(val, config, runtime)
    train, val = known.source.location, asked.source.location
    for images in (known, asked):
        _require_labels(images.source)
        if runtime.ranks.leads:
            announce(
                {"classes": f"in {images.source.location}, {images.source.labels.describe()}"}, ()
            )
    if len(known.classes) == 1:
        raise UsageError(
            f"All images of {train} have the one class {known.classes[0]!r}, so any model "
            "would score 100%. Give the folder that holds the class folders, or a list with labels."
        )
    asked.number_classes_as(known)
    labels = known.labels(known.samples)
    known = known.only(fraction_of_each_class(labels, label_fraction, config.train.seed))
    if (shared := int(asked.is_in(known).sum())) and runtime.ranks.leads:
        log.info(
            f"{shared:,} of the {len(asked):,} images of {val} are also in {train}. "
            "None of them helps to classify itself."
        )
    return known, asked


def without_validation_images(train: ImageSet, val: ImageSet) -> ImageSet:
    """kNN leaves one image out at a time. A classifier can only leave out all of them."""
    rest = train.only(train.samples[~train.is_in(val)])
    asked = val.labels(val.samples)
    lost = asked[~torch.isin(asked, rest.labels(rest.samples))]
    if len(lost):
        raise UsageError(
            f"Every training image of the class {train.classes[lost[0]]!r} is also in --val, "
            "so a classifier would be tested on what it has learnt by heart. Give separate images, "
            "or use `eval knn`, which classifies each image by the others."
        )
    return rest


def _require_labels(source: Source) -> None:
    if doubt := source.labels.doubt:
        raise UsageError(f"The classes of {source.location} are not known.", *doubt)
    unlabelled = np.flatnonzero(source.labels[:] < 0)
    if len(unlabelled):
        raise UsageError(
            f"{len(unlabelled)} images of {source.location} have no class, such as "
            f"{source.name(unlabelled[0])}. Put each image in a folder named after its class, "
            "or give a list with a label for each."
        )
