"""Supervised evaluation: a linear probe on the frozen backbone, or fine-tuning all of it."""

import logging
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mocofast.data.config import AugmentConfig
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.transfer import upload
from mocofast.engine.console import track
from mocofast.engine.evaluation.features import Accuracy, ImageSet, Outputs
from mocofast.engine.evaluation.sync_batch_norm import synchronize_batch_norm
from mocofast.engine.inputs import make_sampler
from mocofast.engine.models.resnet import ResNet
from mocofast.engine.optim.schedule import decay
from mocofast.errors import TrainingError, UsageError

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
    backbone: ResNet, train: ImageSet, val: ImageSet, protocol: Protocol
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
    model = Classifier(body, backbone.num_features, len(train.index.classes))
    model.to(ranks.device).to(memory_format=torch.channels_last)
    model.train(protocol.finetune)

    if protocol.cached:
        batches = _cached_batches(train, train.run(body, "training features"), sampler)
    else:
        batches = _augmented_batches(train, sampler, protocol.epochs)
    with closing(batches):
        _fit(model, batches, sampler.steps_per_epoch, protocol, train)

    logits, ids = val.run(model.eval(), "validation")
    return val.accuracy(*Outputs(logits.argmax(1), ids).gathered(ranks)), model


def _augmented_batches(images: ImageSet, sampler: Sampler, epochs: int) -> Batches:
    steps = range(epochs * sampler.steps_per_epoch)
    with closing(images.loader.stream(sampler.plan, steps)) as stream:
        for views in stream:
            labels = images.labels(torch.from_numpy(views.ids))
            labels[torch.from_numpy(~images.usable_rows(views))] = _IGNORED
            yield images.normalize(views.pixels[:, 0]), upload(labels, images.runtime.device)


def _cached_batches(images: ImageSet, cache: Outputs, sampler: Sampler) -> Batches:
    """Shares of a class-sorted dataset differ, but each step draws on all of them."""
    device, share = images.runtime.device, sampler.batch_size // sampler.ranks
    features, labels = cache.values.to(device), images.labels(cache.ids).to(device)
    generator = torch.Generator().manual_seed(sampler.rank)
    while True:
        order = torch.randperm(len(features), generator=generator).to(device)
        whole_batches = max(1, len(order) // share)
        for rows in order.split(share)[:whole_batches]:
            yield features[rows], labels[rows]


def _fit(
    model: Classifier, batches: Batches, steps: int, protocol: Protocol, data: ImageSet
) -> None:
    runtime, ranks = data.runtime, data.runtime.ranks
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(
        trained, protocol.lr, momentum=0.9, weight_decay=protocol.weight_decay
    )
    scaler = torch.GradScaler(ranks.device.type, enabled=runtime.dtype == torch.float16)
    parallel = DistributedDataParallel(model, broadcast_buffers=False) if ranks.connected else model
    for epoch in range(protocol.epochs):
        optimizer.param_groups[0]["lr"] = protocol.lr * decay("steps", epoch, protocol.epochs)
        title, total = f"epoch {epoch + 1}/{protocol.epochs}", torch.zeros(1, device=ranks.device)
        shown = ranks.leads and not protocol.cached
        for inputs, labels in track(islice(batches, steps), title, steps, shown):
            with runtime.autocast():
                logits = parallel(inputs)
            loss = F.cross_entropy(logits, labels, ignore_index=_IGNORED, reduction="none").mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach()
        mean = ranks.gather(total).mean().item() / steps
        if not math.isfinite(mean):
            raise TrainingError(f"The loss became {mean} in {title}. Lower --lr.")
        if ranks.leads:
            log.info(f"{title}: loss {mean:.3f}")
