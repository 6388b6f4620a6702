"""The weighted kNN classifier. Each rank searches its own share of the training features."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.base.signals import ShouldStop
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.accuracy import GUESSES, NO_GUESS, Accuracy
from mocofast.engine.evaluation.features import Outputs
from mocofast.engine.evaluation.labelled_pair import LabelledPair
from mocofast.engine.evaluation.related import Relations

MOST_NEIGHBOURS, TEMPERATURE = 200, 0.1
_TRAINING_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 16384, 1024


def choose_k(labels: Tensor) -> int:
    """Return the number of neighbours for kNN on a training set with these `labels`.

    It is the usual square root of the set's size, but as if every class had the lower-quartile
    class size, since more neighbours would let large classes outvote small ones. It is at most 200,
    the published value.
    """
    sizes = labels.unique(return_counts=True)[1]
    small = int(sizes.double().quantile(0.25, interpolation="lower"))
    return min(MOST_NEIGHBOURS, math.isqrt(len(sizes) * small))


class _Neighbours(NamedTuple):
    """The similarities and labels of each query's neighbours, both `[queries, neighbours]`."""

    similarities: Tensor
    labels: Tensor

    def nearest(self, count: int) -> "_Neighbours":
        similarities, where = self.similarities.topk(min(count, self.similarities.shape[1]), dim=1)
        return _Neighbours(similarities, self.labels.gather(1, where))

    def vote(self) -> Tensor:
        """Return up to five classes for each query, best first, by its neighbours' weighted votes.

        Votes are tallied only for the classes among a query's neighbours, so the memory does not
        grow with the number of classes. A place that gets no vote holds `NO_GUESS`.
        """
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
    relations: tuple[Relations, Relations] | None = None,
) -> Tensor:
    """Return up to five classes for each query, best first, by a vote of its `k` nearest features.

    All ranks pass the same `queries`, and each passes its own share of the training `features` and
    `labels`. `relations` is the pair for the features and for the queries. With it, an image that
    is related to a query is never its neighbour.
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
            if relations:
                known, asked = relations[0].at(rows).to(device), relations[1].at(block).to(device)
                similarities.masked_fill_(asked.pairs_with(known), -math.inf)
            in_chunk.append(_Neighbours(similarities, classes.expand_as(similarities)).nearest(k))
        best = _join([best, _join(in_chunk, dim=0)], dim=1).nearest(k)

    from_all_ranks = ranks.gather_objects(_Neighbours(best.similarities.cpu(), best.labels.cpu()))
    return _join(from_all_ranks, dim=1).nearest(k).vote()


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def leave_relatives_out(features: Tensor, labels: Tensor, relations: Relations) -> Tensor:
    """Return whether kNN classifies each image correctly, using only the images unrelated to it.

    It runs on this rank alone, with no collective call.
    """
    alone, k = Ranks(features.device), choose_k(labels)
    guesses = knn_guesses(features, labels, features, alone, k, (relations, relations))
    return guesses[:, 0] == labels.cpu()


def evaluate_knn(
    model: nn.Module,
    sets: LabelledPair,
    should_stop: ShouldStop | None = None,
    k: int | None = None,
) -> Accuracy:
    train, val, ranks = sets.train, sets.val, sets.train.runtime.ranks
    model = model.to(ranks.device).to(memory_format=torch.channels_last)
    known = train.run(model, "kNN: training features", should_stop)
    asked = val.run(model, "kNN: validation features", should_stop).gathered(ranks)
    return knn_accuracy(known, asked, sets, k)


def knn_accuracy(
    known: Outputs, asked: Outputs, sets: LabelledPair, k: int | None = None
) -> Accuracy:
    """Return the kNN accuracy of the validation features `asked`, given training features `known`.

    Each rank passes its own share of `known`, and all of `asked`.
    """
    train, val, ranks, (queries, ids) = sets.train, sets.val, sets.train.runtime.ranks, asked
    k = min(k or choose_k(train.labels(train.samples)), len(train))
    relations = (train.relations(known.ids), val.relations(ids)) if sets.overlap else None
    guesses = knn_guesses(known.values, train.labels(known.ids), queries, ranks, k, relations)
    return sets.accuracy(guesses, ids)._replace(k=k)
