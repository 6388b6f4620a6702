"""kNN accuracy during pretraining, on a copy of the weights. It changes no training."""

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
    """Two accuracies are comparable only if they are of the same sets and kind of features."""
    return zlib.crc32(features.encode(), of_the_sets)


class KnnMonitor:
    """kNN on the labelled sets that the user named."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        monitor = config.monitor
        self._features = monitor.features
        self.sets = LabelledPair.open(monitor.train, monitor.val, config, runtime)
        self.sets.require_unrelated_neighbours()
        self.checksum = monitor_checksum(monitor.features, self.sets.checksum)

    def keep_small_images(self, training: Loader) -> None:
        """Decode the sets only once, if they fit in the memory that the `training` images leave."""
        loaders = [training]
        for each in self.sets.train, self.sets.val:
            each.loader = keeping_small_images(each.loader, each.config.data, each.runtime, loaders)
            loaders.append(each.loader)

    def measure(self, weights: Pretrained, should_stop: ShouldStop) -> Hits:
        """Raises `Stopped` if any rank should stop before it is done."""
        hits = evaluate_knn(weights.features(self._features), self.sets, should_stop).hits
        assert hits is not None
        return replace(hits, checksum=self.checksum)


def labelled_sample(labels: Labels, groups: Groups | None = None) -> Ints:
    """Choose the images to measure on, whatever the seed.

    The result is empty unless two classes each have two images that share no group. Of very many
    classes it takes the largest, so that an image has neighbours of its own class.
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
    """Return how often a run measures its own sample. That is always at a checkpoint."""
    train = config.train
    total_steps = train.total_steps(images // train.batch_size)
    affordable = _TRAINED_PER_MEASURED * sample_images / train.batch_size
    steps = max(1, total_steps / _MOST_MEASUREMENTS, affordable)
    return train.checkpoint_every * math.ceil(steps / train.checkpoint_every)


class KnnSample(ImageSet):
    """kNN on some of the run's own images, each classified by those that are not its relatives.

    It recognises copies by their decoded pixels, so that no file is read a second time.
    """

    def __init__(self, loader: Loader, config: Config, runtime: Runtime) -> None:
        source = loader.source
        samples = labelled_sample(source.labels, source.groups)
        super().__init__(loader, config, runtime, torch.from_numpy(samples))
        self.groups = source.groups
        self.can_be_scored = len(samples) > 0  # Measuring may yet find too many copies.
        self._content_of_sample: dict[int, int] = {}
        if isinstance(source, DatasetSource) and runtime.ranks.leads:  # An index has said so.
            show_notes(source.labels.doubt)
        self._every = steps_between_measurements(config, len(source), len(samples))

    def is_due(self, done: int) -> bool:
        """At the start, and at some of the checkpoints."""
        return done % self._every == 0

    def usable_rows(self, views: Views) -> NDArray[np.bool_]:
        """With no warning and no limit, since training counts the unusable files itself."""
        return ~np.isin(views.ids, [each.sample for each in views.unusable])

    def _centre_crops(self, description: str, should_stop: ShouldStop | None) -> Iterator[Views]:
        for views in super()._centre_crops(description, should_stop):
            keys = (content_key(crop.tobytes()) for crop in views.pixels.cpu().numpy())
            self._content_of_sample.update(zip(views.ids.tolist(), keys, strict=True))
            yield views

    def measure(self, weights: Pretrained, should_stop: ShouldStop) -> Hits | None:
        """Returns None if too few images are usable and unrelated. Raises `Stopped`."""
        ranks = self.runtime.ranks
        backbone = weights.backbone().to(ranks.device).to(memory_format=torch.channels_last)
        features, ids = self.run(backbone, "kNN sample", should_stop).gathered(ranks)
        for of_a_rank in ranks.gather_objects(dict(self._content_of_sample)):
            self._content_of_sample |= of_a_rank
        return self.score(features, ids)

    def score(self, features: torch.Tensor, ids: torch.Tensor) -> Hits | None:
        """Classify the images `ids` by any network's features. `measure` must have run."""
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
        """Families enter it only if there are any, so a stored start without them still counts."""
        samples = self.samples.numpy()
        columns = [samples, self.source.labels[samples]]
        columns += [families] if len(np.unique(families)) < len(families) else []
        return zlib.crc32(np.stack(columns).tobytes())
