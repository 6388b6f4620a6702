"""The weighted kNN classifier, in chunks, with each rank keeping its own share of the voters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.config import Features
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.features import Accuracy, ImageSet
from mocofast.engine.models.encoder import Encoder

NEIGHBOURS, TEMPERATURE = 200, 0.1
_VOTERS_AT_ONCE, _QUERIES_AT_ONCE = 65536, 1024


def _keep_nearest(similarities: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    nearest, where = similarities.topk(min(count, similarities.shape[1]), dim=1)
    return nearest, labels.expand_as(similarities).gather(1, where)


def knn_predict(
    voters: Tensor, labels: Tensor, queries: Tensor, ranks: Ranks, neighbours: int = NEIGHBOURS
) -> Tensor:
    """The class of each query. All ranks pass the same queries, and their own voters."""
    device = ranks.device
    queries = F.normalize(queries.to(device), dim=1)
    best = queries.new_empty(len(queries), 0), labels.new_empty(len(queries), 0).to(device)
    for start in range(0, len(voters), _VOTERS_AT_ONCE):
        rows = slice(start, start + _VOTERS_AT_ONCE)
        chunk, classes = F.normalize(voters[rows].to(device), dim=1), labels[rows].to(device)
        blocks = queries.split(_QUERIES_AT_ONCE)
        found = [_keep_nearest(block @ chunk.T, classes, neighbours) for block in blocks]
        new = torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])
        best = _merge([best, new], neighbours)

    from_all_ranks = ranks.gather_objects((best[0].cpu(), best[1].cpu()))
    similarities, classes = _merge(from_all_ranks, neighbours)
    votes = similarities.new_zeros(len(queries), int(classes.max()) + 1)
    return votes.scatter_add_(1, classes, (similarities / TEMPERATURE).exp()).argmax(1)


def _merge(candidates: list[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    similarities, labels = (torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True))
    return _keep_nearest(similarities, labels, count)


def evaluate_knn(
    encoder: Encoder, train: ImageSet, val: ImageSet, features: Features = "pooled"
) -> Accuracy:
    ranks = train.runtime.ranks
    layers = [encoder.backbone, encoder.head] if features == "head" else [encoder.backbone]
    model = nn.Sequential(*layers).to(ranks.device).to(memory_format=torch.channels_last)
    voters = train.run(model, "kNN: training features")
    queries, ids = val.run(model, "kNN: validation features").gathered(ranks)
    predicted = knn_predict(voters.values, train.labels(voters.ids), queries, ranks)
    return val.accuracy(predicted, ids)
