"""Running a model over the centre crops of a dataset, without augmentation.

The ranks share the work, and each usable image is processed exactly once.
"""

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

from mocofast.base.console import announce, track
from mocofast.base.errors import UsageError
from mocofast.base.signals import ShouldStop, Stopped
from mocofast.data.labels.groups import ALONE, Groups
from mocofast.data.loader import Loader, Views
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.data.source import Source
from mocofast.data.survey import check_dataset
from mocofast.data.unusable import Unusable, UnusableTally
from mocofast.engine.config import AnyConfig
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.related import Relations, content_key
from mocofast.engine.inputs import Images, make_loader, open_source
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime

log = logging.getLogger(__name__)

_DIGESTS_AT_ONCE = 128


class Outputs(NamedTuple):
    """A model's outputs for some images, usually one rank's share, with their sample numbers.

    Both tensors are on the CPU.
    """

    values: Tensor
    ids: Tensor

    def gathered(self, ranks: Ranks) -> "Outputs":
        """Return the outputs of all ranks, joined in the dataset's order."""
        if not ranks.connected:
            return self
        # The tensors are cloned, since pickling a slice would send all of its storage.
        shares = ranks.gather_objects((self.values.clone(), self.ids.clone()))
        return Outputs(*(torch.cat(parts) for parts in zip(*shares, strict=True)))


class ImageSet:
    """A dataset, or the subset `samples` of it, that a model can be run over for evaluation.

    Its images are cropped and normalised as the config says.
    """

    groups: Groups | None = None  # The groups of related images, if there is a group column.
    relations_by_sample: Relations  # Indexed by sample number, and set by `relate`.

    def __init__(
        self, loader: Loader, config: AnyConfig, runtime: Runtime, samples: Tensor | None = None
    ) -> None:
        self.loader, self.source = loader, loader.source
        self.samples = torch.arange(len(self.source)) if samples is None else samples
        self._class_numbers = np.arange(len(self.classes))
        self.config, self.runtime = config, runtime
        self.normalize = Normalize(
            config.augment.mean, config.augment.std, runtime.dtype, runtime.device
        )
        self._tally = UnusableTally(self.source, config.data.max_unusable)
        self.unusable: list[Unusable] = []  # The files that have been left out so far.

    @classmethod
    def open(
        cls, images: Images, config: AnyConfig, runtime: Runtime, needs_groups: bool = False
    ) -> Self:
        """Open and check a dataset, and return it as an `ImageSet`.

        If the dataset lacks the config's group column, that is an error only with `needs_groups`.
        """
        source = cache(partial(open_source, images, config.data))
        # Rank 0 opens the dataset first, so that the other ranks find its index in the cache.
        runtime.ranks.on_leader(lambda: check_dataset(source(), config.data))
        opened = cls(make_loader(source(), config.data, runtime), config, runtime)
        try:
            opened.groups = source().groups
            found = opened.groups.describe() if opened.groups else ""
        except UsageError:
            if needs_groups:
                raise
            found = f"none, since it lacks the run's group column {config.data.group_column!r}"
        if found and runtime.ranks.leads:
            announce({"groups": f"in {source().location}, {found}"}, ())
        return opened

    @property
    def classes(self) -> list[str]:
        return self.source.labels.classes

    def __len__(self) -> int:
        return len(self.samples)

    def only(self, samples: Tensor) -> Self:
        """Return a copy that holds only these `samples`, and shares this set's loader."""
        part = copy(self)
        part.samples = samples
        return part

    def in_fp32(self) -> Self:
        """Return the same images, for a model that computes in fp32."""
        exact, augment = copy(self), self.config.augment
        exact.runtime = replace(self.runtime, dtype=torch.float32)
        exact.normalize = Normalize(augment.mean, augment.std, torch.float32, self.runtime.device)
        return exact

    def usable_rows(self, views: Views) -> NDArray[np.bool_]:
        """Return a mask of the batch's rows whose image was usable, and record the unusable files.

        The loader puts another image in the place of an unusable one, and that image would be
        counted under the wrong label. Raise `UsageError` if too many files are unusable.
        """
        self.unusable += (new := self._tally.add(views.unusable))
        for _, path, reason in new:
            log.warning(f"{path} is unusable ({reason}), and is left out.")
        self._tally.refuse_too_many()
        return ~np.isin(views.ids, [each.sample for each in views.unusable])

    def number_classes_as(self, other: "ImageSet") -> None:
        """Give this set's classes the numbers that the classes of the same name have in `other`.

        Raise `UsageError` if `other` lacks one of this set's classes.
        """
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
    def contents(self) -> Tensor:
        """A hash of each image file's bytes, indexed by sample number.

        Identical files get the same hash, whether they come from a folder, a list or a tar.
        """
        ranks, contents = self.runtime.ranks, torch.zeros(len(self.source), dtype=torch.int64)
        chunks = self.samples[ranks.share(len(self))].split(_DIGESTS_AT_ONCE)
        digest, lists = partial(_content_keys, self.source), map(Tensor.tolist, chunks)
        with closing(map_in_processes(digest, lists, self.loader.settings.workers)) as results:
            own = torch.cat([*track(results, "reading images", len(chunks), ranks.leads)])
        contents[self.samples] = torch.cat(ranks.gather_objects(own))
        return contents

    def group_keys(self) -> Ints:
        """Return the key of each sample's group of related images, or `ALONE` if it has none."""
        return self.groups.keys(self.samples.numpy()) if self.groups else np.full(len(self), ALONE)

    def relations(self, ids: Tensor | None = None) -> Relations:
        """Return the `Relations` of the samples `ids`, or by default of all `samples`.

        `relate` must have been called on this set.
        """
        return self.relations_by_sample.at(self.samples if ids is None else ids)

    def _centre_crops(self, description: str, should_stop: ShouldStop | None) -> Iterator[Views]:
        ranks = self.runtime.ranks
        ids = self.samples[ranks.share(len(self))].numpy()
        batch = max(1, self.config.train.batch_size // ranks.size)
        batch = min(batch, self.config.train.micro_batch_size or batch)
        batches = [ids[start : start + batch] for start in range(0, len(ids), batch)]
        data = self.config.data
        plan_of = partial(centre_crop_plan, share=data.centre_crop_share, size=data.image_size)
        # The ranks' shares may differ by an image, and so by a batch. The check for a stop is a
        # collective call, so it is made only for the batches that every rank has.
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
        """Return `model`'s outputs for the usable images in this rank's share of the set.

        Raise `Stopped` if any rank should stop.
        """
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
        for batch in self.batches(model, description, should_stop):
            rows = slice(filled, filled := filled + len(batch.ids))
            values[rows], ids[rows] = batch
        return Outputs(values[:filled], ids[:filled])

    @torch.no_grad()
    def batches(
        self,
        model: Callable[[Tensor], Tensor],
        description: str,
        should_stop: ShouldStop | None = None,
    ) -> Iterator[Outputs]:
        """Yield `model`'s outputs for the usable images in this rank's share, batch by batch."""
        for views in self._centre_crops(description, should_stop):
            usable = self.usable_rows(views)
            with self.runtime.autocast():
                output = model(self.normalize(views.pixels[:, 0]))
            yield Outputs(
                output.cpu()[torch.from_numpy(usable)], torch.from_numpy(views.ids[usable])
            )


def relate(*sets: ImageSet) -> None:
    """Find the related images within and across these sets, and store the result in each set.

    Images are related by a shared group or by identical bytes, so every file is read once.
    """
    contents = torch.cat([each.contents[each.samples] for each in sets]).numpy()
    relations = Relations.of(contents, np.concatenate([each.group_keys() for each in sets]))
    start = 0
    for each in sets:
        row_of_sample = torch.zeros(len(each.source), dtype=torch.int64)
        row_of_sample[each.samples] = torch.arange(start, start + len(each))
        each.relations_by_sample = relations.at(row_of_sample)
        start += len(each)


def _content_keys(source: Source, samples: list[int]) -> Tensor:
    """Return a hash of the file contents of each of the `samples`.

    An unreadable file is hashed by its name, so that unreadable files do not all count as copies of
    each other. The loader reports such a file later.
    """
    contents = (
        data if isinstance(data, bytes) else ascii(source.name(sample)).encode()
        for sample, data in zip(samples, source.wait_for(samples), strict=True)
    )
    return torch.tensor(list(map(content_key, contents)), dtype=torch.int64)
