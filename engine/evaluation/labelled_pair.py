"""A training and a validation set, with their classes matched and their related images found."""

import logging
import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mocofast.base.console import announce
from mocofast.base.errors import UsageError
from mocofast.data.dataset import DatasetSource
from mocofast.data.labels.groups import key_of
from mocofast.data.source import Source
from mocofast.engine.config import AnyConfig
from mocofast.engine.evaluation.accuracy import Accuracy
from mocofast.engine.evaluation.features import ImageSet, relate
from mocofast.engine.evaluation.related import families_of_each_class
from mocofast.engine.evaluation.splits import fraction_of_each_class
from mocofast.engine.hits import Hits, marks_of
from mocofast.engine.inputs import Images
from mocofast.engine.runtime.plan import Runtime

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledPair:
    """A labelled training and validation set, which both use the training set's class numbers."""

    train: ImageSet
    val: ImageSet

    @classmethod
    def open(
        cls,
        train: Images,
        val: Images,
        config: AnyConfig,
        runtime: Runtime,
        label_fraction: float = 1.0,
        needs_groups: bool = False,
    ) -> "LabelledPair":
        """Open both datasets, match their classes by name, and find their related images.

        Only `label_fraction` of each training class is kept. With `needs_groups`, both sets must
        have the config's group column. Otherwise it applies only to a set that has it.
        """
        known, asked = (_open(each, config, runtime, needs_groups) for each in (train, val))
        _match_classes(known, asked)
        labels = known.labels(known.samples)
        known = known.only(fraction_of_each_class(labels, label_fraction, config.train.seed))
        relate(known, asked)
        pair = cls(known, asked)
        if pair.overlap and runtime.ranks.leads:
            log.info(
                f"{pair.overlap:,} of the {len(asked):,} images of {asked.source.location} have "
                f"{pair._relatives} in {known.source.location}. Those do not help to classify them."
            )
        return pair

    @cached_property
    def overlap(self) -> int:
        """The number of validation images with a relative in the training set."""
        return int(self.val.relations().have_relatives_in(self.train.relations()).sum())

    @cached_property
    def checksum(self) -> int:
        """A checksum of both sets' image contents, labels and families of related images.

        Two accuracies are comparable only if they were measured on sets with the same checksum.
        """
        checksum = 0
        for each in self.train, self.val:
            ids = each.samples
            columns = each.contents[ids], each.labels(ids), each.relations().family
            checksum = zlib.crc32(torch.stack(columns).numpy().tobytes(), checksum)
        return checksum

    @property
    def _relatives(self) -> str:
        groups = self.train.groups or self.val.groups
        return f"copies, or images of their group by {groups.origin}," if groups else "copies"

    def require_unrelated_neighbours(self) -> None:
        """Raise `UsageError` if most validation images have no unrelated training example.

        kNN ignores related images, so it would get such an image wrong with any network if all
        training images of its class are related to it.
        """
        labels, families = self.train.labels(self.train.samples), self.train.relations().family
        counts = families_of_each_class(labels, families, len(self.train.classes))
        only_family = torch.zeros_like(counts).scatter_(0, labels, families).where(counts == 1, -1)
        asked = self.val.labels(self.val.samples)
        hopeless = int((only_family[asked] == self.val.relations().family).sum())
        if 2 * hopeless > len(self.val):
            raise UsageError(
                f"For {hopeless:,} of the {len(self.val):,} images of {self.val.source.location}, "
                f"the only training images of their class are {self._relatives} and those may not "
                "help to classify them. Give each class unrelated training images."
            )

    def without_relatives_of_val(self) -> "LabelledPair":
        """Return the pair without the training images that are related to any validation image.

        kNN can skip each query's own relatives, but a trained classifier must learn from none of
        them. Raise `UsageError` if that leaves a validation class with no training image.
        """
        train, val = self.train, self.val
        rest = train.only(train.samples[~train.relations().have_relatives_in(val.relations())])
        asked = val.labels(val.samples)
        lost = asked[~torch.isin(asked, rest.labels(rest.samples))]
        if len(lost):
            raise UsageError(
                f"Every training image of the class {train.classes[lost[0]]!r} is also in "
                f"{val.source.location}, or shares a group with an image there, so a classifier "
                "would be tested on what it has learnt by heart. Give separate images and groups, "
                "or use `eval knn`, which classifies each image by unrelated ones."
            )
        return LabelledPair(rest, val)

    def accuracy(self, guesses: Tensor, ids: Tensor) -> Accuracy:
        """Return the accuracy of the `guesses` for the validation images `ids`."""
        labels, families = self.val.labels(ids), self.val.relations().family.numpy()
        marks = marks_of(len(self.val), ids.numpy(), (guesses[:, 0] == labels).numpy())
        hits = Hits(marks, families, held_out=not self.overlap, checksum=self.checksum)
        accuracy = Accuracy.of(guesses, labels, len(self.train.classes))
        return accuracy._replace(train_images=len(self.train), hits=hits)


def _open(images: Images, config: AnyConfig, runtime: Runtime, needs_groups: bool) -> ImageSet:
    opened = ImageSet.open(images, config, runtime, needs_groups)
    if opened.groups and not needs_groups and _groups_are_the_classes(opened):
        # Pretraining used the class as its group column. Keeping those groups would leave out every
        # training image of a validation image's own class.
        plain = replace(config, data=replace(config.data, group_column=""))
        opened = ImageSet.open(images, plain, runtime)
    _require_labels(opened.source)
    return opened


def _groups_are_the_classes(images: ImageSet) -> bool:
    """Return whether the set's groups of related images are the same as its classes.

    A set with no classes counts too, because an index never takes its group column as the class.
    """
    labels, groups = images.source.labels, images.groups
    assert groups is not None
    if not labels.classes or labels.origin == groups.origin:
        return True
    keys_of_classes = np.array(list(map(key_of, labels.classes)))
    return np.array_equal(keys_of_classes[labels[:]], groups.keys(images.samples.numpy()))


def _match_classes(train: ImageSet, val: ImageSet) -> None:
    _use_class_names(train.source, val.source)
    for source in train.source, val.source:
        if train.runtime.ranks.leads:
            announce({"classes": f"in {source.location}, {source.labels.describe()}"}, ())
    if len(train.classes) == 1:
        raise UsageError(
            f"All images of {train.source.location} have the one class {train.classes[0]!r}, so "
            "any model would score 100%. Give the folder that holds the class folders, or a list "
            "with labels."
        )
    for images in train, val:
        images.number_classes_as(train)


def _use_class_names(train: Source, val: Source) -> None:
    """Label a Python dataset's images by their class names instead of their class numbers.

    Nothing changes if the other set has only numbers, since the classes could then not be matched.
    """
    names = [
        each.named_labels if isinstance(each, DatasetSource) else each.labels
        for each in (train, val)
    ]
    if names[0] is None or names[1] is None:
        return
    are_datasets = isinstance(train, DatasetSource) and isinstance(val, DatasetSource)
    if are_datasets or set(names[0].classes) & set(names[1].classes):
        train.labels, val.labels = names[0], names[1]


def _require_labels(source: Source) -> None:
    if doubt := source.labels.doubt:
        raise UsageError(f"The classes of {source.location} are not known.", *doubt)
    unlabelled = np.flatnonzero(source.labels[:] < 0)
    if len(unlabelled):
        raise UsageError(
            f"{len(unlabelled)} images of {source.location} have no class, such as "
            f"{source.name(unlabelled[0])}. Put each image in a folder named after its class, "
            "or give a list or a dataset with a label for each."
        )
