"""The weighted kNN classifier. Each rank searches its own share of the training features."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.accuracy import GUESSES, NO_GUESS, Accuracy
from mocofast.engine.evaluation.features import ImageSet
from mocofast.signals import ShouldStop

MOST_NEIGHBOURS, TEMPERATURE = 200, 0.1
_TRAINING_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 16384, 1024


def choose_k(labels: Tensor) -> int:
    """The usual square root of the dataset's size, were all classes as small as the small ones.

    More neighbours would let large classes outvote them. Large datasets get the published 200.
    """
    sizes = labels.unique(return_counts=True)[1]
    small = int(sizes.double().quantile(0.25, interpolation="lower"))
    return min(MOST_NEIGHBOURS, math.isqrt(len(sizes) * small))


class _Neighbours(NamedTuple):
    """Both are `[queries, neighbours]`."""

    similarities: Tensor
    labels: Tensor

    def nearest(self, count: int) -> "_Neighbours":
        similarities, where = self.similarities.topk(min(count, self.similarities.shape[1]), dim=1)
        return _Neighbours(similarities, self.labels.gather(1, where))

    def vote(self) -> Tensor:
        """A query's neighbours have few of all the classes, and only those get a column."""
        labels, order = self.labels.sort(dim=1)
        weights = (self.similarities.gather(1, order) / TEMPERATURE).exp()
        column = labels.diff(dim=1, prepend=labels[:, :1]).bool().cumsum(1)
        votes = torch.zeros_like(weights).scatter_add_(1, column, weights)
        classes = torch.zeros_like(labels).scatter_(1, column, labels)
        votes, best = votes.topk(min(GUESSES, votes.shape[1]), dim=1)
        return classes.gather(1, best).where(votes > 0, NO_GUESS)


def _join(parts: list[_Neighbours], dim: int) -> _Neighbours:
    similarities = torch.cat([part.similarities for part in parts], dim)
    return _Neighbours(similarities, torch.cat([part.labels for part in parts], dim))


def knn_guesses(
    features: Tensor,
    labels: Tensor,
    queries: Tensor,
    ranks: Ranks,
    k: int,
    identities: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each query's classes, best first. All ranks pass the same queries, and their own features.

    `identities` number the features' and the queries' images. No image is its own neighbour.
    """
    device = ranks.device
    queries = F.normalize(queries.to(device), dim=1)
    no_labels = labels.new_empty(len(queries), 0).to(device)
    best = _Neighbours(queries.new_empty(len(queries), 0), no_labels)
    for rows in _slices(len(features), _TRAINING_ROWS_AT_ONCE):
        chunk, classes = F.normalize(features[rows].to(device), dim=1), labels[rows].to(device)
        in_chunk = []
        for block in _slices(len(queries), _QUERIES_AT_ONCE):
            similarities = queries[block] @ chunk.T
            if identities:
                known, asked = identities[0][rows].to(device), identities[1][block].to(device)
                similarities.masked_fill_(asked[:, None] == known, -math.inf)
            in_chunk.append(_Neighbours(similarities, classes.expand_as(similarities)).nearest(k))
        best = _join([best, _join(in_chunk, dim=0)], dim=1).nearest(k)

    from_all_ranks = ranks.gather_objects(_Neighbours(best.similarities.cpu(), best.labels.cpu()))
    return _join(from_all_ranks, dim=1).nearest(k).vote()


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def leave_one_out(features: Tensor, labels: Tensor) -> Tensor:
    """For each image, whether all the others classify it rightly. It makes no collective call."""
    each = torch.arange(len(features))
    alone = Ranks(features.device)
    guesses = knn_guesses(features, labels, features, alone, choose_k(labels), (each, each))
    return guesses[:, 0] == labels.cpu()


def evaluate_knn(
    model: nn.Module,
    train: ImageSet,
    val: ImageSet,
    should_stop: ShouldStop | None = None,
    k: int | None = None,
) -> Accuracy:
    ranks = train.runtime.ranks
    model = model.to(ranks.device).to(memory_format=torch.channels_last)
    known = train.run(model, "kNN: training features", should_stop)
    queries, ids = val.run(model, "kNN: validation features", should_stop).gathered(ranks)
    k = min(k or choose_k(train.labels(train.samples)), len(train))
    identities = train.identities[known.ids], val.identities[ids]
    guesses = knn_guesses(known.values, train.labels(known.ids), queries, ranks, k, identities)
    accuracy = Accuracy.of(guesses, val.labels(ids), len(train.classes))
    return accuracy._replace(train_images=len(train), k=k)
