"""Seeded subsets and cross-validation folds of a labelled set, stratified by class."""

import numpy as np
import torch
from torch import Tensor


def _shuffled_within_classes(labels: Tensor, seed: int) -> Tensor:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return shuffled[labels[shuffled].argsort(stable=True)]


def fraction_of_each_class(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Return the sorted indices into `labels` of a random `fraction` of each class.

    Every class keeps at least one. With the same seed, a larger fraction includes a smaller one.
    """
    order, sizes = _shuffled_within_classes(labels, seed), labels.bincount()
    place_in_class = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    kept = (fraction * sizes.double()).round().clamp(min=1)
    return order[place_in_class < kept[labels[order]]].sort().values


def stratified_folds(labels: Tensor, families: Tensor, folds: int, seed: int) -> Tensor:
    """Return each image's cross-validation fold, with each class spread evenly over the folds.

    A family of related images stays in one fold, and counts under the label of its first image.
    """
    _, first, family = np.unique(families.numpy(), return_index=True, return_inverse=True)
    in_order = np.sort(first)  # The folds must not depend on how the families are numbered.
    of_families = _shuffled_within_classes(labels[in_order], seed).argsort() % folds
    return of_families[in_order.searchsorted(first[family])]
