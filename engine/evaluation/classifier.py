"""Supervised evaluation: a linear probe on the frozen backbone, or fine-tuning all of it."""

import logging
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mocofast.base.console import track
from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.signals import ShouldStop, Stopped
from mocofast.data.config import AugmentConfig
from mocofast.data.sampling.sampler import Plan, Sampler
from mocofast.data.sampling.views import ViewGroup
from mocofast.data.transfer import upload
from mocofast.engine.config import flatten
from mocofast.engine.evaluation.accuracy import GUESSES, Accuracy
from mocofast.engine.evaluation.features import ImageSet, Outputs
from mocofast.engine.evaluation.labelled_pair import LabelledPair
from mocofast.engine.evaluation.rate_search import RateSearch
from mocofast.engine.evaluation.resume_file import ResumeFile
from mocofast.engine.evaluation.sync_batch_norm import synchronize_batch_norm
from mocofast.engine.inputs import make_sampler
from mocofast.engine.models.backbones import feature_width
from mocofast.engine.optim.schedule import decay
from mocofast.engine.runtime.plan import Runtime

log = logging.getLogger(__name__)

_CROP_AND_FLIP = AugmentConfig(min_area=0.08, jitter_p=0, grey_p=0, blur_p=0)
_IGNORED = -100  # The loss skips this label. It marks images that are unusable or held out.
# Each batch is a pair of the inputs and their labels, which are `[images, heads]`.
Batches = Generator[tuple[Tensor, Tensor], None, None]


@dataclass(frozen=True, kw_only=True)
class ClassifierRecipe:
    """The settings for training a linear probe or for fine-tuning.

    The optimizer is SGD with momentum 0.9. The learning rate is divided by 10 at 60% and at 80% of
    the epochs.
    """

    epochs: int
    # None means that the learning rate is searched for, which needs a frozen backbone and no weight
    # decay.
    lr: float | None
    weight_decay: float = 0.0
    finetune: bool = False
    cached: bool = False  # Whether to train on centre-crop features that are computed only once.

    def __post_init__(self) -> None:
        if self.epochs < 1 or not (self.lr is None or 0 < self.lr < math.inf):
            raise UsageError("--epochs must be at least 1, and --lr a positive number.")


class Classifier(nn.Module):
    """A backbone with several linear classification heads, which are computed as one layer.

    All heads start from the same weights.
    """

    def __init__(self, backbone: nn.Module, features: int, classes: int, heads: int) -> None:
        super().__init__()
        self.backbone, self.heads = backbone, heads
        weight = torch.empty(classes, features)
        weight.normal_(std=0.01, generator=torch.Generator().manual_seed(0))
        self.fc = nn.Linear(features, classes * heads, device="meta")
        self._set_fc(weight.repeat_interleave(heads, dim=0), torch.zeros(classes * heads))

    def _set_fc(self, weight: Tensor, bias: Tensor) -> None:
        self.fc.weight, self.fc.bias = (nn.Parameter(t.detach().clone()) for t in (weight, bias))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits, `[images, classes, heads]`, of images or of precomputed features."""
        features = inputs if inputs.ndim == 2 else self.backbone(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            logits: Tensor = self.fc(features.float())
        return torch.unflatten(logits, 1, (-1, self.heads))

    def keep_only(self, head: int) -> None:
        self._set_fc(self.fc.weight[head :: self.heads], self.fc.bias[head :: self.heads])
        self.heads = 1

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        """Return the class that each head predicts for each input, as `[images, heads]`."""
        return self.forward(inputs).argmax(1)

    def guess(self, inputs: Tensor) -> Tensor:
        """Return the first head's five most likely classes for each input, best first."""
        logits = self.forward(inputs)[..., 0]
        return logits.topk(min(GUESSES, logits.shape[1])).indices


@contextmanager
def trained_classifier(
    backbone: nn.Module,
    sets: LabelledPair,
    recipe: ClassifierRecipe,
    should_stop: ShouldStop,
) -> Iterator[tuple[Accuracy, Classifier]]:
    """Train a classifier on `sets.train`, and yield its accuracy on `sets.val` and the model.

    The file from which training can resume is deleted only when the `with` block ends without an
    error. Raise `Stopped` if `should_stop` asks for a stop.
    """
    train, val = sets.train, sets.val
    ranks, classes = train.runtime.ranks, len(train.classes)
    sampler, search = _sampler(train), RateSearch(train, recipe.lr)
    features = feature_width(backbone, train.config)
    unused = [p for name, p in backbone.named_parameters() if name.endswith("mask_token")]
    backbone.requires_grad_(recipe.finetune)
    for parameter in unused:  # DDP would wait for the gradient of an unused parameter.
        parameter.requires_grad_(False)
    body = synchronize_batch_norm(backbone, ranks) if recipe.finetune else backbone
    model = Classifier(body, features, classes, len(search.rate_of_head))
    model.to(ranks.device).to(memory_format=torch.channels_last)
    model.train(recipe.finetune)

    resume_file = _resume_file(model, train, recipe, sampler, search)
    fit = _Fit(model, recipe, search, train.runtime, sampler.steps_per_epoch, resume_file)
    try:
        cache = train.run(body, "training features", should_stop) if recipe.cached else None
        if cache:
            batches = _cached_batches(train, cache, search, sampler, fit.steps_left)
        else:
            batches = _augmented_batches(train, search, sampler, fit.steps_left, should_stop)
        with closing(batches):
            fit.run(batches, should_stop)
        head = 0 if recipe.lr else _best_head(model, search, cache, should_stop)
        model.eval().keep_only(head)
        # `predict` and the exports compute in fp32, and must give the accuracy that is reported.
        guesses, ids = val.in_fp32().run(model.guess, "validation", should_stop).gathered(ranks)
    except Stopped:
        if resume_file.failure:
            raise TrainingError(f"Stopped, but not saved. {resume_file.failure}") from None
        raise
    yield sets.accuracy(guesses, ids)._replace(lr=search.rates[head]), model
    resume_file.forget()


def _sampler(train: ImageSet) -> Sampler:
    ranks = train.runtime.ranks
    batch_size = min(train.config.train.batch_size, len(train) // ranks.size * ranks.size)
    if not batch_size:
        raise UsageError(f"{ranks.size} ranks cannot share {len(train)} images. Start fewer.")
    if batch_size % ranks.size:
        raise UsageError(
            f"{ranks.size} ranks cannot share a batch of {batch_size}. Set --batch_size."
        )
    one_view = ViewGroup(count=1, size=train.config.data.image_size, recipe=_CROP_AND_FLIP)
    return make_sampler(train.config, len(train), ranks, batch_size, (one_view,))


def _resume_file(
    model: Classifier,
    train: ImageSet,
    recipe: ClassifierRecipe,
    sampler: Sampler,
    search: RateSearch,
) -> ResumeFile:
    """Return the file in which this classifier's training saves its progress.

    The file is identified by the whole recipe and config, less a few keys that cannot affect the
    result, so that a newly added option is covered automatically.
    """
    config = flatten(asdict(train.config))
    for key in ("data.workers", "data.max_unusable", "data.cache_gb", "data.root"):
        del config[key]
    # Cached features stay on their rank, so only then do the batches depend on the number of ranks.
    ranks = sampler.ranks if recipe.cached else None
    settings = recipe, config, train.runtime.dtype, sampler.batch_size, ranks
    images = train.contents[train.samples], train.labels(train.samples), train.relations().family
    tensors = *model.state_dict().values(), *images, search.rate_of_head
    return ResumeFile(settings, tensors, train.runtime.ranks)


def _best_head(
    model: Classifier, search: RateSearch, cache: Outputs | None, should_stop: ShouldStop
) -> int:
    images = search.held_out
    if not cache:
        return search.best_head(*images.run(model.predict, "held-out images", should_stop))
    parts = cache.values.split(images.config.train.batch_size)
    predicted = torch.cat([model.predict(part.to(images.runtime.device)).cpu() for part in parts])
    return search.best_head(predicted, cache.ids)


def _labels_for_heads(images: ImageSet, search: RateSearch, ids: Tensor) -> Tensor:
    return images.labels(ids)[:, None].where(~search.hidden(ids), _IGNORED)


def _augmented_batches(
    images: ImageSet, search: RateSearch, sampler: Sampler, steps: range, should_stop: ShouldStop
) -> Batches:
    def plan_of(step: int) -> Plan:
        plan = sampler.plan(step)
        return replace(plan, ids=images.samples.numpy()[plan.ids])

    with closing(images.loader.stream(plan_of, steps, should_stop)) as stream:
        for views in stream:
            labels = _labels_for_heads(images, search, torch.from_numpy(views.ids))
            labels[torch.from_numpy(~images.usable_rows(views))] = _IGNORED
            yield images.normalize(views.pixels[:, 0]), upload(labels, images.runtime.device)


def _cached_batches(
    images: ImageSet, cache: Outputs, search: RateSearch, sampler: Sampler, steps: range
) -> Batches:
    """Yield a shuffled batch of this rank's cached features and labels for each of the `steps`.

    If the dataset is sorted by class, the ranks hold different classes. That does no harm, since
    every step combines a batch from each rank.
    """
    device, share = images.runtime.device, sampler.batch_size // sampler.ranks
    features = cache.values.to(device)
    labels = _labels_for_heads(images, search, cache.ids).to(device)
    generator = torch.Generator().manual_seed(sampler.seed * sampler.ranks + sampler.rank)

    def rows_of_each_step() -> Iterator[Tensor]:
        while True:
            order = torch.randperm(len(features), generator=generator).to(device)
            yield from order.split(share)[: max(1, len(order) // share)]

    for rows in islice(rows_of_each_step(), steps.start, steps.stop):
        yield features[rows], labels[rows]


class _Fit:
    """The training loop of a classifier, which continues from the resume file if there is one."""

    def __init__(
        self,
        model: Classifier,
        recipe: ClassifierRecipe,
        search: RateSearch,
        runtime: Runtime,
        steps_per_epoch: int,
        resume_file: ResumeFile,
    ) -> None:
        self._recipe, self._runtime, self._resume_file = recipe, runtime, resume_file
        self._steps_per_epoch, self._done = steps_per_epoch, 0
        # One optimizer trains all heads. With no weight decay, scaling a head's loss is the same as
        # scaling its learning rate.
        self._rates = search.rates
        self._loss_scales = (search.rate_of_head / self._rates[0]).float().to(runtime.device)
        trained = model if recipe.finetune else model.fc
        self._optimizer = torch.optim.SGD(
            trained.parameters(), self._rates[0], momentum=0.9, weight_decay=recipe.weight_decay
        )
        in_fp16 = recipe.finetune and runtime.dtype == torch.float16  # The heads are in fp32.
        self._scaler = torch.GradScaler(runtime.device.type, enabled=in_fp16)
        self._parts: dict[str, Any] = {"model": trained, "optimizer": self._optimizer}
        if saved := resume_file.load():
            self._done = saved["step"]
            for name, part in self._parts.items():
                part.load_state_dict(saved[name])
        self._model: nn.Module = model
        if runtime.ranks.connected:
            self._model = DistributedDataParallel(model, broadcast_buffers=False)

    @property
    def steps_left(self) -> range:
        return range(self._done, self._recipe.epochs * self._steps_per_epoch)

    def run(self, batches: Batches, should_stop: ShouldStop) -> None:
        recipe, ranks = self._recipe, self._runtime.ranks
        shown = ranks.leads and not recipe.cached
        for epoch in range(self._done // self._steps_per_epoch, recipe.epochs):
            rate = self._rates[0] * decay("steps", epoch, recipe.epochs)
            self._optimizer.param_groups[0]["lr"] = rate
            steps = (epoch + 1) * self._steps_per_epoch - self._done
            title = f"epoch {epoch + 1}/{recipe.epochs}"
            totals = torch.zeros(len(self._rates), device=ranks.device)
            for inputs, labels in track(islice(batches, steps), title, steps, shown):
                totals += self._step(inputs, labels)[: len(totals)]
                if ranks.any(should_stop()):
                    self._save()
                    raise Stopped
                if self._resume_file.is_due:
                    self._save()
            lowest = ranks.mean(totals).min().item() / steps
            if not math.isfinite(lowest):
                self._resume_file.forget()
                remedy = "Lower --lr." if recipe.lr else "The backbone's features are not finite."
                raise TrainingError(f"The loss became {lowest} in {title}. {remedy}")
            # An epoch on cached features takes a moment, so only every tenth one is reported.
            if shown or (ranks.leads and (recipe.epochs - epoch) % 10 == 1):
                log.info(f"{title}: loss {lowest:.3f}")
        self._save()  # A stop during the validation must not lose the finished training.

    def _step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Take one optimizer step on a batch, and return each head's loss."""
        with self._runtime.autocast():
            logits = self._model(inputs)
        losses = F.cross_entropy(logits, labels, ignore_index=_IGNORED, reduction="none")
        losses = losses.sum(0) / max(1, len(losses))  # A rank may have no usable image.
        self._optimizer.zero_grad()
        self._scaler.scale((losses * self._loss_scales).sum()).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._done += 1
        return losses.detach()

    def _save(self) -> None:
        """Save the step number, the trained weights and the optimizer's state in the resume file.

        The fp16 loss scale is left out, since it settles again within a few steps.
        """
        states = {name: part.state_dict() for name, part in self._parts.items()}
        self._resume_file.save({"step": self._done, **states})
