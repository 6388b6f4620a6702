"""An adapter that presents the user's own Python dataset, such as a torch Dataset, as a `Source`.

The dataset can be any object that has a length and returns an image for each index.
"""

import hashlib
import io
import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.decode import as_shown
from mocofast.data.images.errors import UnreadableFile, UnusableImage, require_size
from mocofast.data.images.metadata import exif_turn
from mocofast.data.labels.class_names import class_names
from mocofast.data.labels.groups import Groups
from mocofast.data.labels.labels import Field, Labels, label_text
from mocofast.data.randomness import Ints
from mocofast.data.sampling.order import random_order
from mocofast.data.source import Fingerprint, Runs, Source

FROM_PYTHON = "the dataset "  # The prefix of every `DatasetSource.location`.
_LABELS_CHECKED, _MOST_CLASSES_CHECKED = 64, 256


class DatasetSource(Source):
    """A `Source` that takes its images and labels from the user's own Python dataset.

    Labels are read from the dataset's items: from at most `most_labels` of them, or else from all.
    If the dataset has an attribute `targets` that agrees with a sample of the items, that is used
    instead, which saves reading them.
    """

    def __init__(self, dataset: Any, config: DataConfig, most_labels: int | None = None) -> None:
        self.location = FROM_PYTHON + type(dataset).__name__
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise UsageError(
                f"{self.location} needs a length above 0, and an image for each index."
            )
        self._dataset, self._config, self._most_labels = dataset, config, most_labels
        self._count = len(dataset)
        self._of_processes: dict[int, tuple[Any, threading.Lock]] = {}
        self.fingerprint = self._fingerprint()

    def __len__(self) -> int:
        return self._count

    def name(self, sample: int) -> str:
        return f"[{sample}]"

    def path(self, sample: int) -> str:
        return f"{self.location}[{sample}]"

    def files(self) -> Iterator[str]:
        return iter(())

    @property
    def how_to_list_unusable(self) -> str:
        return "A run lists those that it meets in unusable.jsonl."

    def read(self, sample: int) -> bytes:
        """Return a sample's image as the bytes of a file.

        An image that is already encoded stays as it is, so that the GPU's decoders can take it. An
        image given as pixels is serialised in the `.npy` format.
        """
        try:
            return self._as_file(self._item(sample)[0])
        except (UnusableImage, UsageError):
            raise
        except Exception as error:  # The user's code may raise anything.
            is_storage = isinstance(error, OSError) and error.errno is not None
            kind = UnreadableFile if is_storage else UnusableImage
            raise kind(f"{type(error).__name__}: {error}") from error

    def read_all(self, samples: Sequence[int], runs: Runs = ()) -> Iterator[bytes | UnusableImage]:
        """Yield each sample's bytes, or the error that makes it unusable.

        The samples are read one at a time, since the user's dataset may not be thread-safe.
        """
        return (self._read_unless_away(self.read, sample) for sample in samples)

    def _item(self, sample: int) -> tuple[Any, Any]:
        """Return the dataset's item as `(image, label)`. The label is None if the item has none.

        Each process uses its own shallow copy of the dataset, so that a file which the dataset
        opens on first use is not shared between processes.
        """
        if os.getpid() not in self._of_processes:
            self._of_processes.setdefault(os.getpid(), (copy(self._dataset), threading.Lock()))
        dataset, lock = self._of_processes[os.getpid()]
        with lock:
            item = dataset[int(sample)]
        if isinstance(item, Mapping):
            return item["image"], item.get("label")
        return (
            (item[0], item[1] if item[1:] else None)
            if isinstance(item, tuple | list)
            else (item, None)
        )

    def _as_file(self, image: Any) -> bytes:
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        if isinstance(image, Image.Image):
            require_size(image.width, image.height, self._config.max_pixels)
            is_shown = self._config.channels in (1, 3) and image.mode[0] not in "IF"
            image = (
                as_shown(image, exif_turn(image), self._config.channels)
                if is_shown
                else np.asarray(image)
            )
        elif isinstance(image, torch.Tensor):
            image = image.detach().cpu()
            image = (image.float() if image.is_floating_point() else image).numpy()
        elif not isinstance(image, np.ndarray):
            raise UsageError(
                f"{self.location} gives a {type(image).__name__}. Let it give a Pillow image, an "
                "array, a tensor or encoded bytes, alone or before a label."
            )
        # `torchvision.io.read_file` returns an encoded file in this form.
        if image.ndim == 1 and image.dtype == np.uint8:
            return bytes(image.tobytes())
        np.save(file := io.BytesIO(), image, allow_pickle=False)
        return file.getvalue()

    def _fingerprint(self) -> Fingerprint:
        probes, again = ([self._digest(sample) for sample in self._probed()] for _ in range(2))
        if not any(probes):
            try:
                self.read(0)
            except UnusableImage as error:
                raise UsageError(f"{self.location} gives no images: {error}") from error
        if probes != again:
            raise UsageError(
                f"{self.location} gives another image each time that it is asked, so no run could "
                "continue exactly. Take its random transforms away: mocofast makes the views."
            )
        digest = hashlib.sha256(repr((len(self), probes)).encode()).hexdigest()
        return Fingerprint(
            samples=len(self), source=self.location, names_digest=digest, probes=probes
        )

    def _column(self, name: str) -> Field | None:
        """Return the dataset's attribute `name` if it has one value per image, or else None."""
        values: Any = getattr(self._dataset, name, None)
        if not (hasattr(values, "__len__") and len(values) == len(self)):
            return None
        return _as_field(values)

    def _named_column(self, key: str, name: str) -> Field:
        if field := self._column(name):
            return field
        raise UsageError(
            f"{key} is {name!r}, and {self.location} has no such list. It must be an attribute "
            "with one value for each image."
        )

    @cached_property
    def labels(self) -> Labels:  # type: ignore[override]
        if column := self._config.label_column:
            return Labels(self._named_column("data.label_column", column), f"its {column}")
        targets = self._column("targets")
        if targets and targets.values and self._returns(targets):
            return Labels(targets, "its labels")
        return self._read_labels()

    @cached_property
    def named_labels(self) -> Labels | None:
        """The labels with their classes named, or None if the dataset only numbers its classes."""
        numbers = self.labels
        if not all(name.removeprefix("-").isdecimal() for name in numbers.classes):
            return numbers
        if self._config.label_column not in ("", "targets"):
            return None
        names = class_names(self._dataset, np.array(numbers.classes, np.int64)[numbers[:]])
        return None if names is None else Labels(_as_field(names), "its class names")

    def _some_samples(self, count: int) -> Ints:
        return np.sort(random_order(np.arange(min(count, len(self))), len(self), seed=0, epoch=0))

    def _returns(self, targets: Field) -> bool:
        """Return whether the labels in a sample of the dataset's items agree with `targets`.

        The sample covers as many classes as is affordable. An item with no label counts as
        agreeing.
        """
        of_each_class = np.unique(targets.codes, return_index=True)[1][:_MOST_CLASSES_CHECKED]
        for sample in np.union1d(self._some_samples(_LABELS_CHECKED), of_each_class):
            try:
                label = self._item(sample)[1]
            except Exception:  # The loader will report this image as unusable.
                continue
            code = targets.codes[sample]
            stated = targets.values[code] if code >= 0 else ""
            if label is not None and _text(label) != stated:
                return False
        return True

    def _read_labels(self) -> Labels:
        samples = self._some_samples(self._most_labels or len(self))
        found: list[str | None] = []
        failures: list[str] = []
        for sample in track(samples, "reading labels", len(samples)):
            try:
                label = self._item(sample)[1]
            except Exception as error:  # The user's code may raise anything.
                found.append(None)
                failures.append(f"[{sample}] raises {type(error).__name__}: {error}")
                continue
            found.append(_text(label))
            if found[-1] is None:
                failures.append(f"[{sample}] has a label of the type {type(label).__name__}")
            # If none of the first items has a label, assume that the rest have none either.
            if len(found) == _LABELS_CHECKED and not any(found):
                break
        values, known = _as_field(found)
        codes = np.full(len(self), -1, np.int32)
        codes[samples[: len(found)]] = known
        doubt = [
            f"{len(failures):,} of the {len(found):,} labels that were read from {self.location} "
            f"are unusable: {example}. An accuracy needs one number or text for each image. "
            "Return that, or name an attribute that lists them as the label column."
            for example in failures[:1]
        ]
        return Labels(Field(values, codes), "its labels", doubt)

    @cached_property
    def groups(self) -> Groups | None:  # type: ignore[override]
        if not (column := self._config.group_column):
            return None
        names, codes = self._named_column("data.group_column", column)
        return Groups.named(len(self), names, codes.__getitem__, f"its {column}")


def _text(cell: Any) -> str | None:
    """Return a label as text, which is empty if the label is missing.

    Return None for a value that is not a single class label, such as a mask or a list of boxes.
    """
    if hasattr(cell, "shape") and math.prod(cell.shape) == 1:
        cell = cell.item()
    elif isinstance(cell, list | tuple) and len(cell) == 1:
        return _text(cell[0])
    return label_text(cell) if isinstance(cell, str | int | float | None) else None


def _as_field(cells: Any) -> Field:
    numbers = {"": -1}
    codes = (numbers.setdefault(_text(cell) or "", len(numbers) - 1) for cell in cells)
    array = np.fromiter(codes, np.int32, len(cells))
    return Field(list(numbers)[1:], array)
