"""`eval`, `embed` and `similar`: from a checkpoint and paths to a result, on any ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mocofast.data.config import BackendName, DataConfig, ValueRange
from mocofast.engine.checkpoint.loading import load_at_size
from mocofast.engine.checkpoint.pretrained import Pretrained
from mocofast.engine.config import Config, Features, Precision
from mocofast.engine.console import announce
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.evaluation.accuracy import Accuracy
from mocofast.engine.evaluation.classifier import Protocol, evaluate_classifier
from mocofast.engine.evaluation.features import ImageSet, Outputs, labelled_pair
from mocofast.engine.evaluation.knn import evaluate_knn
from mocofast.engine.evaluation.similar import draw_sheet, find_neighbours
from mocofast.engine.runtime.plan import Runtime, loader_runtime
from mocofast.errors import UsageError
from mocofast.files import atomic_write
from mocofast.outputs import check_output
from mocofast.signals import stop_requests

_MOST_ON_A_SHEET = 64  # Rows, and neighbours in a row.


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    checkpoint: str
    arch: str | None = None  # For a file that does not say.
    batch_size: int = 256
    image_size: int | None = None  # By default, as in pretraining.
    precision: Precision = "fp32"
    backend: BackendName = "auto"
    workers: int | None = None
    value_range: ValueRange | None = None  # By default, as in pretraining.
    max_unusable: float = DataConfig.max_unusable

    @contextmanager
    def _open(self) -> Iterator[tuple[Pretrained, Config, Runtime]]:
        pretrained = load_at_size(self.checkpoint, self.arch, self.image_size)
        if self.batch_size < 2:
            raise UsageError(f"--batch_size is {self.batch_size}. Use at least 2.")
        config = Config(model=pretrained.config.model, augment=pretrained.config.augment).override(
            {
                "data.image_size": pretrained.config.data.image_size,
                "data.value_range": self.value_range or pretrained.config.data.value_range,
                "data.backend": self.backend,
                "data.workers": self.workers,
                "data.max_unusable": self.max_unusable,
                "train.batch_size": self.batch_size,
                "train.precision": self.precision,
                # Unused here, but a config must be consistent.
                "moco": {"bn_group_size": self.batch_size, "queue_size": self.batch_size},
            }
        )
        with join_ranks() as ranks:
            runtime = loader_runtime(config, ranks)
            if ranks.leads:
                setup = runtime.describe()
                shown = {name: setup[name] for name in ("device", "precision", "collectives")}
                announce(shown, runtime.notes)
            yield pretrained, config, runtime

    def knn(self, train: str, val: str, features: Features = "pooled") -> Accuracy:
        with self._open() as (pretrained, config, runtime):
            sets = labelled_pair(train, val, config, runtime)
            _announce_loader(sets[0])
            return evaluate_knn(pretrained.features(features), *sets)

    def classify(self, train: str, val: str, protocol: Protocol, out: str = "") -> Accuracy:
        """`out` receives the backbone and `fc` as one state dict, under torchvision's names.

        After a stop signal it raises `Stopped`, and the same call continues.
        """
        if out:
            check_output(Path(out), "weights", [self.checkpoint])
        with self._open() as (pretrained, config, runtime), stop_requests() as should_stop:
            sets = labelled_pair(train, val, config, runtime)
            _announce_loader(sets[0])
            accuracy, model = evaluate_classifier(
                pretrained.backbone(), *sets, protocol, should_stop
            )
            if out and runtime.ranks.leads:
                named = model.state_dict().items()
                state = {name.removeprefix("backbone."): tensor.cpu() for name, tensor in named}
                with atomic_write(Path(out)) as file:
                    torch.save(state, file)
            return accuracy

    def embed(self, data: str, out: str) -> tuple[int, int]:
        """Write features, paths and any labels to an .npz file. Returns the features' shape."""
        check_output(Path(out), "features", [self.checkpoint])
        with self._features_of(data) as (images, (features, ids)):
            index = images.index
            if images.runtime.ranks.leads:
                arrays: dict[str, Any] = {
                    "features": features.numpy(),
                    "paths": np.array([index.path(sample) for sample in ids.tolist()]),
                }
                if index.classes:
                    arrays["labels"] = index.labels[ids.numpy()].astype(np.int64)
                    arrays["classes"] = np.array(index.classes)
                with atomic_write(Path(out)) as file:
                    np.savez(file, **arrays)
            return len(features), features.shape[1]

    def similar(
        self, data: str, out: str, rows: int, neighbours: int, seed: int
    ) -> list[list[str]]:
        """Write a sheet to `out`. Returns each row's paths: an image's, then its neighbours'."""
        if not out.lower().endswith(".png"):
            raise UsageError("Set --out to the .png file that the sheet goes to.")
        if not all(1 <= count <= _MOST_ON_A_SHEET for count in (rows, neighbours)):
            raise UsageError(f"--rows and --neighbours must be from 1 to {_MOST_ON_A_SHEET}.")
        check_output(Path(out), "a picture", [self.checkpoint, data])
        with self._features_of(data) as (images, (features, ids)):
            found = find_neighbours(features, ids, rows, neighbours, seed)
            if images.runtime.ranks.leads:
                with atomic_write(Path(out)) as file:
                    draw_sheet(found, images.loader.backend).save(file, "PNG")
            return [list(map(images.index.path, row)) for row in found.samples.tolist()]

    @contextmanager
    def _features_of(self, data: str) -> Iterator[tuple[ImageSet, Outputs]]:
        with self._open() as (pretrained, config, runtime):
            images = ImageSet.open(data, config, runtime)
            _announce_loader(images)
            backbone = (
                pretrained.backbone().to(runtime.device).to(memory_format=torch.channels_last)
            )
            yield images, images.run(backbone, "features").gathered(runtime.ranks)


def _announce_loader(images: ImageSet) -> None:
    if images.runtime.ranks.leads:
        announce({"loader": images.loader.settings.backend}, images.loader.settings.notes)
