"""The weighted kNN classifier. Each rank searches its own share of the training features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.features import Accuracy, ImageSet
from mocofast.signals import ShouldStop

NEIGHBOURS, TEMPERATURE = 200, 0.1
_TRAINING_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 65536, 1024


class _Neighbours(NamedTuple):
    """Both are `[queries, neighbours]`."""

    similarities: Tensor
    labels: Tensor

    def nearest(self, count: int) -> "_Neighbours":
        similarities, where = self.similarities.topk(min(count, self.similarities.shape[1]), dim=1)
        return _Neighbours(similarities, self.labels.gather(1, where))


def _join(parts: list[_Neighbours], dim: int) -> _Neighbours:
    similarities = torch.cat([part.similarities for part in parts], dim)
    return _Neighbours(similarities, torch.cat([part.labels for part in parts], dim))


def knn_predict(
    features: Tensor, labels: Tensor, queries: Tensor, ranks: Ranks, neighbours: int = NEIGHBOURS
) -> Tensor:
    """The class of each query. All ranks pass the same queries, and their own training features."""
    device = ranks.device
    queries = F.normalize(queries.to(device), dim=1)
    no_labels = labels.new_empty(len(queries), 0).to(device)
    best = _Neighbours(queries.new_empty(len(queries), 0), no_labels)
    for start in range(0, len(features), _TRAINING_ROWS_AT_ONCE):
        rows = slice(start, start + _TRAINING_ROWS_AT_ONCE)
        chunk, classes = F.normalize(features[rows].to(device), dim=1), labels[rows].to(device)
        in_chunk = [
            _Neighbours(block @ chunk.T, classes.expand(len(block), -1)).nearest(neighbours)
            for block in queries.split(_QUERIES_AT_ONCE)
        ]
        best = _join([best, _join(in_chunk, dim=0)], dim=1).nearest(neighbours)

    from_all_ranks = ranks.gather_objects(_Neighbours(best.similarities.cpu(), best.labels.cpu()))
    best = _join(from_all_ranks, dim=1).nearest(neighbours)
    votes = best.similarities.new_zeros(len(queries), int(best.labels.max()) + 1)
    votes.scatter_add_(1, best.labels, (best.similarities / TEMPERATURE).exp())
    return votes.argmax(1)


def evaluate_knn(
    model: nn.Module, train: ImageSet, val: ImageSet, should_stop: ShouldStop | None = None
) -> Accuracy:
    ranks = train.runtime.ranks
    model = model.to(ranks.device).to(memory_format=torch.channels_last)
    known = train.run(model, "kNN: training features", should_stop)
    queries, ids = val.run(model, "kNN: validation features", should_stop).gathered(ranks)
    predicted = knn_predict(known.values, train.labels(known.ids), queries, ranks)
    return val.accuracy(predicted, ids)
