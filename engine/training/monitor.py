"""kNN accuracy during pretraining, on a copy of the weights. It changes no training."""

import math
import zlib

import numpy as np
import torch
from numpy.typing import NDArray

from mocofast.data.labels import Labels
from mocofast.data.loader import Loader, Views
from mocofast.data.randomness import Ints
from mocofast.data.sampling.order import random_order
from mocofast.engine.config import Config
from mocofast.engine.evaluation.features import ImageSet, labelled_pair
from mocofast.engine.evaluation.knn import evaluate_knn, leave_one_out
from mocofast.engine.metrics.gain import HIT, MISS, UNUSABLE
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.step import TrainStep
from mocofast.engine.weights.pretrained import Pretrained
from mocofast.signals import ShouldStop, Stopped

MOST_IMAGES, _MOST_CLASSES, _MOST_DRAWS = 2000, 100, 200_000
_MOST_MEASUREMENTS = 10
# Training on an image costs four forward passes or more, so measuring adds at most 5%.
_TRAINED_PER_MEASURED = 5


class KnnMonitor:
    """On the labelled sets that the user named."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config = config
        self._sets = labelled_pair(config.monitor.train, config.monitor.val, config, runtime)

    def measure(self, step: TrainStep, should_stop: ShouldStop) -> float | None:
        """None if any rank should stop before it is done."""
        model = Pretrained(self._config, step.tensors()).features(self._config.monitor.features)
        try:
            accuracy = evaluate_knn(model, *self._sets, should_stop)
        except Stopped:
            return None
        return accuracy.top1


def labelled_sample(labels: Labels) -> Ints:
    """The same for every seed, and empty unless two classes have two images each.

    Of very many classes it takes the largest, so that an image has neighbours of its own class.
    """
    count = len(labels)
    drawn = random_order(np.arange(min(count, _MOST_DRAWS)), count, seed=0, epoch=0)
    drawn = _of_largest_classes(drawn[labels[drawn] >= 0], labels)[:MOST_IMAGES]
    drawn = _of_largest_classes(drawn, labels)  # The cut may have left an image alone in its class.
    return np.sort(drawn) if len(np.unique(labels[drawn])) > 1 else drawn[:0]


def _of_largest_classes(samples: Ints, labels: Labels) -> Ints:
    classes, sizes = np.unique(labels[samples], return_counts=True)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_CLASSES]
    return samples[np.isin(labels[samples], classes[largest[sizes[largest] > 1]])]


class KnnSample(ImageSet):
    """On some of the run's own images, each classified by all the others."""

    def __init__(self, loader: Loader, config: Config, runtime: Runtime, samples: Ints) -> None:
        super().__init__(loader, config, runtime, torch.from_numpy(samples))
        self.checksum = zlib.crc32(np.stack([samples, self.source.labels[samples]]).tobytes())
        self._recipe, train = config, config.train
        total_steps = len(self.source) // train.batch_size * train.epochs
        affordable = _TRAINED_PER_MEASURED * len(samples) / train.batch_size
        steps = max(total_steps / _MOST_MEASUREMENTS, affordable)
        self._every = train.checkpoint_every * math.ceil(steps / train.checkpoint_every)

    def is_due(self, done: int) -> bool:
        """At the start, and at some of the checkpoints."""
        return done % self._every == 0

    def usable_rows(self, views: Views) -> NDArray[np.bool_]:
        """With no warning and no limit, since training counts the unusable files itself."""
        return ~np.isin(views.ids, [each.sample for each in views.unusable])

    def measure(self, step: TrainStep, should_stop: ShouldStop) -> str:
        """A character for each image, or nothing if too few are usable. Raises `Stopped`."""
        backbone = Pretrained(self._recipe, step.tensors()).backbone().to(self.runtime.device)
        backbone = backbone.to(memory_format=torch.channels_last)
        features, ids = self.run(backbone, "kNN sample", should_stop).gathered(self.runtime.ranks)
        if len(ids) < 2:
            return ""
        hits = leave_one_out(features, self.labels(ids))
        marks = np.full(len(self), UNUSABLE)
        marks[torch.searchsorted(self.samples, ids).numpy()] = np.where(hits.numpy(), HIT, MISS)
        return "".join(marks)
