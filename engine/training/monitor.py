"""Measuring kNN accuracy during pretraining. It uses a copy of the weights, and alters no step."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from mocofast.base.signals import ShouldStop
from mocofast.data.dataset import DatasetSource
from mocofast.data.labels.groups import Groups
from mocofast.data.labels.labels import Labels
from mocofast.data.loader import Loader, Views
from mocofast.data.randomness import Ints
from mocofast.data.sampling.order import random_order
from mocofast.data.survey import show_notes
from mocofast.engine.config import Config
from mocofast.engine.evaluation.features import ImageSet
from mocofast.engine.evaluation.knn import evaluate_knn, leave_relatives_out
from mocofast.engine.evaluation.labelled_pair import LabelledPair
from mocofast.engine.evaluation.related import Relations, content_key, families_of_each_class
from mocofast.engine.hits import Hits, marks_of
from mocofast.engine.inputs import keeping_small_images
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.weights.pretrained import Pretrained

MOST_IMAGES, _MOST_CLASSES, _MOST_DRAWS = 2000, 100, 200_000
_MOST_MEASUREMENTS = 10
# Training on an image costs four forward passes or more, so measuring adds at most 5%.
_TRAINED_PER_MEASURED = 5


def monitor_checksum(features: str, of_the_sets: int) -> int:
    """Combine the checksum of the monitor's two datasets with the kind of `features` compared.

    Two kNN accuracies are comparable only if this checksum is the same for both.
    """
    return zlib.crc32(features.encode(), of_the_sets)


class KnnMonitor:
    """Measures kNN accuracy on the labelled datasets `monitor.train` and `monitor.val`."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        monitor = config.monitor
        self._features = monitor.features
        self.sets = LabelledPair.open(monitor.train, monitor.val, config, runtime)
        self.sets.require_unrelated_neighbours()
        self.checksum = monitor_checksum(monitor.features, self.sets.checksum)

    def keep_small_images(self, training: Loader) -> None:
        """Cache the monitor's decoded images if they are small, so that each is decoded once.

        They must fit into the memory that the `training` loader's cache leaves free.
        """
        loaders = [training]
        for each in self.sets.train, self.sets.val:
            each.loader = keeping_small_images(each.loader, each.config.data, each.runtime, loaders)
            loaders.append(each.loader)

    def measure(self, weights: Pretrained, should_stop: ShouldStop) -> Hits:
        """Return which validation images kNN classifies correctly with these `weights`.

        Raise `Stopped` if any rank is asked to stop before the measurement is done.
        """
        hits = evaluate_knn(weights.features(self._features), self.sets, should_stop).hits
        assert hits is not None
        return replace(hits, checksum=self.checksum)


def labelled_sample(labels: Labels, groups: Groups | None = None) -> Ints:
    """Return the sorted numbers of the labelled images on which a run measures kNN accuracy.

    The choice does not depend on the run's seed. It is empty unless two classes each have two
    images that are not in the same group of related images. If there are very many classes, only
    the largest are used, so that an image has neighbours of its own class.
    """

    def of_largest_classes(samples: Ints) -> Ints:
        classes, label, sizes = np.unique(labels[samples], return_inverse=True, return_counts=True)
        keys = groups.keys(samples) if groups else -1
        units = torch.from_numpy(np.where(keys < 0, -1 - samples, keys))
        has_two = families_of_each_class(torch.from_numpy(label), units, len(classes)).numpy() > 1
        largest = np.argsort(-sizes, kind="stable")
        return samples[np.isin(label, largest[has_two[largest]][:_MOST_CLASSES])]

    count = len(labels)
    drawn = random_order(np.arange(min(count, _MOST_DRAWS)), count, seed=0, epoch=0)
    drawn = of_largest_classes(drawn[labels[drawn] >= 0])[:MOST_IMAGES]
    drawn = of_largest_classes(drawn)  # The cut may have left an image alone in its class.
    return np.sort(drawn) if len(np.unique(labels[drawn])) > 1 else drawn[:0]


def steps_between_measurements(config: Config, images: int, sample_images: int) -> int:
    """Return the steps between two kNN measurements on a sample of the run's own images.

    The result is a multiple of `train.checkpoint_every`, so that each measured step is also saved.
    """
    train = config.train
    total_steps = train.total_steps(images // train.batch_size)
    affordable = _TRAINED_PER_MEASURED * sample_images / train.batch_size
    steps = max(1, total_steps / _MOST_MEASUREMENTS, affordable)
    return train.checkpoint_every * math.ceil(steps / train.checkpoint_every)


class KnnSample(ImageSet):
    """A labelled sample of the run's own training images, on which kNN accuracy is measured.

    Each image is classified by the others, except for its copies and its group of related images.
    Copies are recognised by their decoded pixels, so that no file is read a second time.
    """

    def __init__(self, loader: Loader, config: Config, runtime: Runtime) -> None:
        source = loader.source
        samples = labelled_sample(source.labels, source.groups)
        super().__init__(loader, config, runtime, torch.from_numpy(samples))
        self.groups = source.groups
        self.can_be_scored = len(samples) > 0  # Measuring may yet find too many copies.
        self._content_of_sample: dict[int, int] = {}
        # A dataset on disk has already shown these notes when its index was opened.
        if isinstance(source, DatasetSource) and runtime.ranks.leads:
            show_notes(source.labels.doubt)
        self._every = steps_between_measurements(config, len(source), len(samples))

    def is_due(self, done: int) -> bool:
        """Return whether to measure after `done` steps: at step 0, and at some checkpoints."""
        return done % self._every == 0

    def usable_rows(self, views: Views) -> NDArray[np.bool_]:
        """Return a mask of the batch's rows whose image was usable, and so was not replaced.

        This gives no warning and applies no limit, since training counts the unusable files itself.
        """
        return ~np.isin(views.ids, [each.sample for each in views.unusable])

    def _centre_crops(self, description: str, should_stop: ShouldStop | None) -> Iterator[Views]:
        for views in super()._centre_crops(description, should_stop):
            keys = (content_key(crop.tobytes()) for crop in views.pixels.cpu().numpy())
            self._content_of_sample.update(zip(views.ids.tolist(), keys, strict=True))
            yield views

    def measure(self, weights: Pretrained, should_stop: ShouldStop) -> Hits | None:
        """Return which of the sample's images kNN classifies correctly with these `weights`.

        Return None if too few images are usable and unrelated. A stop request raises `Stopped`.
        """
        ranks = self.runtime.ranks
        backbone = weights.backbone().to(ranks.device).to(memory_format=torch.channels_last)
        features, ids = self.run(backbone, "kNN sample", should_stop).gathered(ranks)
        for of_a_rank in ranks.gather_objects(dict(self._content_of_sample)):
            self._content_of_sample |= of_a_rank
        return self.score(features, ids)

    def score(self, features: torch.Tensor, ids: torch.Tensor) -> Hits | None:
        """Return which of the images `ids` kNN classifies correctly from any network's `features`.

        Return None if too few are usable and unrelated. `measure` must have run first, since it
        finds the copies.
        """
        were_usable = torch.tensor([sample in self._content_of_sample for sample in ids.tolist()])
        features, ids = features[were_usable.bool()], ids[were_usable.bool()]
        contents = np.array([self._content_of_sample[sample] for sample in ids.tolist()], np.int64)
        relations, labels = Relations.of(contents, self.only(ids).group_keys()), self.labels(ids)
        has_two = families_of_each_class(labels, relations.family, len(self.classes)) > 1
        self.can_be_scored = int(has_two.sum()) > 1
        if not self.can_be_scored:
            return None
        kept, places = has_two[labels], torch.searchsorted(self.samples, ids).numpy()
        are_right = leave_relatives_out(features[kept], labels[kept], relations.at(kept))
        marks = marks_of(len(self), places[kept.numpy()], are_right.numpy())
        families = np.arange(len(self))
        families[places] = places[relations.family.numpy()]
        return Hits(marks, families, held_out=False, checksum=self._checksum(families))

    def _checksum(self, families: Ints) -> int:
        """Return a checksum of the sample's images, labels and `families` of related images.

        The families are included only if some images are related, so that a measurement of step 0
        that was stored without families stays comparable.
        """
        samples = self.samples.numpy()
        columns = [samples, self.source.labels[samples]]
        columns += [families] if len(np.unique(families)) < len(families) else []
        return zlib.crc32(np.stack(columns).tobytes())
