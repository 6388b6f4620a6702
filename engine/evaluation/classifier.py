"""Supervised evaluation: a linear probe on the frozen backbone, or fine-tuning all of it."""

import logging
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mocofast.data.config import AugmentConfig
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.transfer import upload
from mocofast.engine.console import track
from mocofast.engine.evaluation.accuracy import GUESSES, Accuracy
from mocofast.engine.evaluation.features import ImageSet, Outputs
from mocofast.engine.evaluation.progress import Progress
from mocofast.engine.evaluation.sync_batch_norm import synchronize_batch_norm
from mocofast.engine.inputs import make_sampler
from mocofast.engine.models.backbones import feature_width
from mocofast.engine.optim.schedule import decay
from mocofast.engine.runtime.plan import Runtime
from mocofast.errors import TrainingError, UsageError
from mocofast.signals import ShouldStop, Stopped

log = logging.getLogger(__name__)

_CROP_AND_FLIP = AugmentConfig(min_area=0.08, jitter_p=0, grey_p=0, blur_p=0)
_IGNORED = -100  # The label of a row whose image was unusable.
Batches = Generator[tuple[Tensor, Tensor], None, None]


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """SGD with momentum 0.9, and a tenth of the rate at 60 and at 80 percent of the epochs."""

    epochs: int
    lr: float
    weight_decay: float = 0.0
    finetune: bool = False
    cached: bool = False  # Train on features of centre crops that are computed once.


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.fc = backbone, nn.Linear(features, classes)
        nn.init.normal_(self.fc.weight, std=0.01, generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(self.fc.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` are images, or features that were computed beforehand."""
        features = inputs if inputs.ndim == 2 else self.backbone(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            logits: Tensor = self.fc(features.float())
        return logits


def evaluate_classifier(
    backbone: nn.Module, train: ImageSet, val: ImageSet, protocol: Protocol, should_stop: ShouldStop
) -> tuple[Accuracy, Classifier]:
    ranks = train.runtime.ranks
    if not (protocol.epochs >= 1 and 0 < protocol.lr < math.inf):
        raise UsageError("--epochs must be at least 1, and --lr a positive number.")
    batch_size = min(train.config.train.batch_size, len(train.index) // ranks.size * ranks.size)
    if batch_size % ranks.size or not batch_size:
        raise UsageError(
            f"{ranks.size} ranks cannot share a batch of {batch_size}. Set --batch_size."
        )
    recipe = replace(train.config, augment=_CROP_AND_FLIP)
    sampler = make_sampler(recipe, len(train.index), ranks, batch_size, views=1)
    backbone.requires_grad_(protocol.finetune)
    body = synchronize_batch_norm(backbone, ranks) if protocol.finetune else backbone
    model = Classifier(body, feature_width(backbone), len(train.index.classes))
    model.to(ranks.device).to(memory_format=torch.channels_last)
    model.train(protocol.finetune)

    dataset = train.index.record["names_digest"], train.index.record["probes"], train.index.classes
    views = train.config.data.image_size, train.config.data.value_range
    progress = Progress(model, (protocol, batch_size, dataset, views), ranks)
    fit = _Fit(model, protocol, train.runtime, sampler.steps_per_epoch, progress)
    if protocol.cached:
        cache = train.run(body, "training features", should_stop)
        batches = _cached_batches(train, cache, sampler, fit.steps_left)
    else:
        batches = _augmented_batches(train, sampler, fit.steps_left, should_stop)
    with closing(batches):
        fit.run(batches, should_stop)

    logits, ids = val.run(model.eval(), "validation", should_stop)
    classes = logits.shape[1]
    guesses, ids = Outputs(logits.topk(min(GUESSES, classes)).indices, ids).gathered(ranks)
    accuracy = Accuracy.of(guesses, val.labels(ids), classes)._replace(lr=protocol.lr)
    progress.forget()
    return accuracy, model


def _augmented_batches(
    images: ImageSet, sampler: Sampler, steps: range, should_stop: ShouldStop
) -> Batches:
    with closing(images.loader.stream(sampler.plan, steps, should_stop)) as stream:
        for views in stream:
            labels = images.labels(torch.from_numpy(views.ids))
            labels[torch.from_numpy(~images.usable_rows(views))] = _IGNORED
            yield images.normalize(views.pixels[:, 0]), upload(labels, images.runtime.device)


def _cached_batches(images: ImageSet, cache: Outputs, sampler: Sampler, steps: range) -> Batches:
    """Shares of a class-sorted dataset differ, but each step draws on all of them."""
    device, share = images.runtime.device, sampler.batch_size // sampler.ranks
    features, labels = cache.values.to(device), images.labels(cache.ids).to(device)
    generator = torch.Generator().manual_seed(sampler.rank)

    def rows_of_each_step() -> Iterator[Tensor]:
        while True:
            order = torch.randperm(len(features), generator=generator).to(device)
            yield from order.split(share)[: max(1, len(order) // share)]

    for rows in islice(rows_of_each_step(), steps.start, steps.stop):
        yield features[rows], labels[rows]


class _Fit:
    """The classifier's training, from where an earlier job left it."""

    def __init__(
        self,
        model: Classifier,
        protocol: Protocol,
        runtime: Runtime,
        steps_per_epoch: int,
        progress: Progress,
    ) -> None:
        self._protocol, self._runtime, self._progress = protocol, runtime, progress
        self._steps_per_epoch, self._done = steps_per_epoch, 0
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.SGD(
            trained, protocol.lr, momentum=0.9, weight_decay=protocol.weight_decay
        )
        self._scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self._parts: dict[str, Any] = {"model": model, "optimizer": self._optimizer}
        if saved := progress.load():
            self._done = saved["step"]
            for name, part in self._parts.items():
                part.load_state_dict(saved[name])
        self._model: nn.Module = model
        if runtime.ranks.connected:
            self._model = DistributedDataParallel(model, broadcast_buffers=False)

    @property
    def steps_left(self) -> range:
        return range(self._done, self._protocol.epochs * self._steps_per_epoch)

    def run(self, batches: Batches, should_stop: ShouldStop) -> None:
        protocol, ranks = self._protocol, self._runtime.ranks
        for epoch in range(self._done // self._steps_per_epoch, protocol.epochs):
            rate = protocol.lr * decay("steps", epoch, protocol.epochs)
            self._optimizer.param_groups[0]["lr"] = rate
            steps = (epoch + 1) * self._steps_per_epoch - self._done
            title, shown = (
                f"epoch {epoch + 1}/{protocol.epochs}",
                ranks.leads and not protocol.cached,
            )
            total = torch.zeros(1, device=ranks.device)
            for inputs, labels in track(islice(batches, steps), title, steps, shown):
                total += self._step(inputs, labels)
                if ranks.any(should_stop()):
                    self._save()
                    raise Stopped
                if self._progress.is_due:
                    self._save()
            mean = ranks.gather(total).mean().item() / steps
            if not math.isfinite(mean):
                self._progress.forget()
                raise TrainingError(f"The loss became {mean} in {title}. Lower --lr.")
            if ranks.leads:
                log.info(f"{title}: loss {mean:.3f}")
        self._save()  # The validation may yet be stopped.

    def _step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with self._runtime.autocast():
            logits = self._model(inputs)
        loss = F.cross_entropy(logits, labels, ignore_index=_IGNORED, reduction="none").mean()
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._done += 1
        return loss.detach()

    def _save(self) -> None:
        """fp16's loss scale is left out, and found again within a few steps."""
        states = {name: part.state_dict() for name, part in self._parts.items()}
        self._progress.save({"step": self._done, **states})
