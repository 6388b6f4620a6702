"""The `eval` and `embed` jobs: from a checkpoint and paths to a result, on any number of ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mocofast.data.config import BackendName, ValueRange
from mocofast.engine.checkpoint.loading import load_pretrained
from mocofast.engine.config import Config, Features, Precision
from mocofast.engine.console import announce
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.evaluation.classifier import Protocol, evaluate_classifier
from mocofast.engine.evaluation.features import Accuracy, ImageSet, labelled_pair
from mocofast.engine.evaluation.knn import evaluate_knn
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime, loader_runtime
from mocofast.errors import UsageError
from mocofast.files import atomic_write


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    checkpoint: str
    batch_size: int = 256
    image_size: int | None = None  # By default, as in pretraining.
    precision: Precision = "fp32"
    backend: BackendName = "auto"
    workers: int | None = None
    value_range: ValueRange | None = None  # By default, as in pretraining.

    @contextmanager
    def _open(self) -> Iterator[tuple[Encoder, Config, Runtime]]:
        pretrained = load_pretrained(self.checkpoint)
        if self.batch_size < 2:
            raise UsageError(f"--batch_size is {self.batch_size}. Use at least 2.")
        config = Config(model=pretrained.config.model, augment=pretrained.config.augment).override(
            {
                "data.image_size": self.image_size or pretrained.config.data.image_size,
                "data.value_range": self.value_range or pretrained.config.data.value_range,
                "data.backend": self.backend,
                "data.workers": self.workers,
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
            yield pretrained.encoder(), config, runtime

    def knn(self, train: str, val: str, features: Features = "pooled") -> Accuracy:
        with self._open() as (encoder, config, runtime):
            sets = labelled_pair(train, val, config, runtime)
            _announce_loader(sets[0])
            return evaluate_knn(encoder, *sets, features)

    def classify(self, train: str, val: str, protocol: Protocol, out: str = "") -> Accuracy:
        """`out` receives the backbone and `fc` as one state dict, under torchvision's names."""
        with self._open() as (encoder, config, runtime):
            sets = labelled_pair(train, val, config, runtime)
            _announce_loader(sets[0])
            self._check_out(out)
            accuracy, model = evaluate_classifier(encoder.backbone, *sets, protocol)
            if out and runtime.ranks.leads:
                named = model.state_dict().items()
                state = {name.removeprefix("backbone."): tensor.cpu() for name, tensor in named}
                with atomic_write(Path(out)) as file:
                    torch.save(state, file)
            return accuracy

    def embed(self, data: str, out: str) -> tuple[int, int]:
        """Write `features` and `paths` to an .npz file. Returns the features' shape."""
        with self._open() as (encoder, config, runtime):
            images = ImageSet(data, config, runtime)
            _announce_loader(images)
            self._check_out(out)
            backbone = encoder.backbone.to(runtime.device).to(memory_format=torch.channels_last)
            features, ids = images.run(backbone, "features").gathered(runtime.ranks)
            if runtime.ranks.leads:
                paths = np.array([images.index.path(sample) for sample in ids.tolist()])
                with atomic_write(Path(out)) as file:
                    np.savez(file, features=features.numpy(), paths=paths)
            return len(features), features.shape[1]

    def _check_out(self, out: str) -> None:
        """Before the work, not after it."""
        if out:
            path = Path(out)
            if path.is_dir() or path.resolve() == Path(self.checkpoint).resolve():
                raise UsageError(
                    f"--out {out} is a folder or the checkpoint itself. Name a new file."
                )
            path.parent.mkdir(parents=True, exist_ok=True)


def _announce_loader(images: ImageSet) -> None:
    if images.runtime.ranks.leads:
        announce({"loader": images.loader.settings.backend}, images.loader.settings.notes)
