"""Timing the transforms inside a user's dataset, separately from its reading and decoding."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Dataset
from torchvision import transforms
from torchvision.transforms import v2

_NAME_OF_A_TRANSFORM = re.compile("transform|aug", re.IGNORECASE)


class TransformTimer:
    """A timer that adds up the wall time and CPU time spent in a dataset's transforms.

    It counts the calls made through the copy of the dataset that `watched` returns.
    """

    def __init__(self) -> None:
        self.calls, self.wall_seconds, self.cpu_seconds = 0, 0.0, 0.0
        # The wall time of each transform inside torchvision's `Compose`, by its name.
        self.seconds_of_part = defaultdict[str, float](float)

    def watched(self, dataset: Any) -> Any:
        """Return a shallow copy of `dataset` with timed transforms. The original is unchanged."""
        changes: dict[str, Any] = {}
        for name, value in getattr(dataset, "__dict__", {}).items():
            if callable(value) and _NAME_OF_A_TRANSFORM.search(name):
                changes[name] = _Timed(self._with_timed_parts(value), self)
            elif name == "dataset" and isinstance(value, Dataset):
                changes[name] = self.watched(value)
        if isinstance(dataset, ConcatDataset):
            changes["datasets"] = list(map(self.watched, dataset.datasets))
        if changes:
            vars(dataset := copy(dataset)).update(changes)
        return dataset

    def _with_timed_parts(self, transform: Any) -> Any:
        if type(transform) not in (transforms.Compose, v2.Compose):
            return transform

        def timed(part: Callable[..., Any], *inputs: Any) -> Any:
            start, result = time.perf_counter(), part(*inputs)
            name = getattr(part, "__name__", type(part).__name__)
            self.seconds_of_part[name] += time.perf_counter() - start
            return result

        watched = copy(transform)
        vars(watched)["transforms"] = [partial(timed, part) for part in transform.transforms]
        return watched


class _Timed:
    def __init__(self, transform: Callable[..., Any], timer: TransformTimer) -> None:
        self._transform, self._timer = transform, timer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        for each in inputs:
            if isinstance(each, Image.Image):
                each.load()  # Otherwise Pillow would decode it inside the transform.
        start, cpu_start = time.perf_counter(), time.process_time()
        result = self._transform(*inputs, **keywords)
        self._timer.wall_seconds += time.perf_counter() - start
        self._timer.cpu_seconds += time.process_time() - cpu_start
        self._timer.calls += 1
        return result
