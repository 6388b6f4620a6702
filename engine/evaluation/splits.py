"""Seeded parts of a labelled set, in which each class keeps its share."""

import numpy as np
import torch
from torch import Tensor


def _shuffled_within_classes(labels: Tensor, seed: int) -> Tensor:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return shuffled[labels[shuffled].argsort(stable=True)]


def fraction_of_each_class(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Places in `labels`, at least one for each class. A larger fraction includes a smaller."""
    order, sizes = _shuffled_within_classes(labels, seed), labels.bincount()
    place_in_class = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    kept = (fraction * sizes.double()).round().clamp(min=1)
    return order[place_in_class < kept[labels[order]]].sort().values


def stratified_folds(labels: Tensor, families: Tensor, folds: int, seed: int) -> Tensor:
    """Return each image's fold. A family stays together, and counts under its first label."""
    _, first, family = np.unique(families.numpy(), return_index=True, return_inverse=True)
    in_order = np.sort(first)  # So that the families' numbers make no difference.
    of_families = _shuffled_within_classes(labels[in_order], seed).argsort() % folds
    return of_families[in_order.searchsorted(first[family])]
