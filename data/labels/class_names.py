"""Finding the class names for the integer labels that a user's Python dataset returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from mocofast.data.randomness import Ints


def class_names(dataset: Any, numbers: Ints, samples: Ints | None = None) -> list[str] | None:
    """Return the class name for each label in `numbers`, or None if any name is uncertain.

    `numbers[i]` is the label of the dataset's item `samples[i]`. By default, `numbers` covers the
    whole dataset in order.
    """
    samples = np.arange(len(numbers)) if samples is None else samples
    if isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        return class_names(inner, numbers, np.asarray(dataset.indices)[samples] % len(inner))
    if isinstance(dataset, ConcatDataset):  # Each part has its own numbering of classes.
        starts, found = [0, *dataset.cumulative_sizes], np.empty(len(samples), object)
        for part, start, end in zip(dataset.datasets, starts, starts[1:], strict=False):
            inside = (start <= samples) & (samples < end)
            if (of_part := class_names(part, numbers[inside], samples[inside] - start)) is None:
                return None
            found[inside] = of_part
        return list(found)
    names = _stated_names(dataset)
    are_named = np.all((numbers >= 0) & (numbers < len(names)))
    if not are_named or not _are_its_targets(dataset, numbers, samples):
        return None
    return [names[number] for number in numbers.tolist()]


def _stated_names(dataset: Any) -> list[str]:
    """Return a dataset's class names, in the order of their numbers, or [] if it has no sound list.

    They come from torchvision's `classes`, or from a Hugging Face dataset's `label` feature.
    """
    features, names = getattr(dataset, "features", None), getattr(dataset, "classes", None)
    if isinstance(features, Mapping) and "label" in features:
        names = getattr(features["label"], "names", None)
    is_a_list = isinstance(names, list | tuple | np.ndarray)
    if names is None or not (is_a_list and all(isinstance(name, str) for name in names)):
        return []
    numbers = {str(name): number for number, name in enumerate(names)}
    is_consistent = getattr(dataset, "class_to_idx", numbers) == numbers
    return list(numbers) if is_consistent and len(numbers) == len(names) else []


def _are_its_targets(dataset: Any, numbers: Ints, samples: Ints) -> bool:
    """Return whether `numbers` still use the dataset's own class numbering, so its names apply.

    A `target_transform` may renumber the classes without changing the list of names. So `numbers`
    must match the dataset's `targets`, or if it has none, there must be no such transform.
    """
    targets = getattr(dataset, "targets", None)
    if targets is None or len(targets) != len(dataset):
        return getattr(dataset, "target_transform", None) is None
    return np.array_equal(np.asarray(targets)[samples].ravel(), numbers)
