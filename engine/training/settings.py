"""Resolving the config that the user asked for into the final one that a run uses.

Every command that runs or shows a part of pretraining resolves its config here, in two stages. The
first gives a draft, and the second fits that to the dataset. The draft needs no dataset, so a
mistake in it is reported before any time is spent on listing images.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, cached_property, partial
from statistics import median
from typing import Any

from mocofast.base.console import announce
from mocofast.base.errors import UsageError
from mocofast.base.outputs import local_path
from mocofast.data.backends.choice import validate_backend
from mocofast.data.dataset import DatasetSource
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.readers.contents import locate
from mocofast.data.readers.records import Place
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, ModelConfig, flatten
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.fitting import (
    Values,
    backbone_lr_scale_for,
    fine_tunes_a_student,
    why_adjusted,
)
from mocofast.engine.inputs import check_transform, fitted_to, with_measured_bands
from mocofast.engine.methods.registry import required_method
from mocofast.engine.metrics.trackers.choice import require_installed
from mocofast.engine.models.admission import require_trainable
from mocofast.engine.runtime.hardware import Hardware
from mocofast.engine.runtime.plan import choose_dtype, require_runnable
from mocofast.engine.teacher.loading import forget_teacher, with_sizes_of_teacher
from mocofast.engine.training.monitor import MOST_IMAGES
from mocofast.engine.weights.initial import lacks_head, load_init, with_arch_of_weights
from mocofast.engine.weights.pretrained import Pretrained

log = logging.getLogger(__name__)

# The only key in which ranks may differ, since nodes may have different numbers of cores.
_WORKERS = "data.workers"


class Request:
    """A user's request for a run, which resolves its config and opens its weights and dataset once.

    `asked` is the config as the user gave it. `draft` is the stored run's config, or else the
    preset's, with the user's keys and the architecture of the initial weights. `resolve` fits the
    draft to the dataset. Every rank must create the request, and every rank must call `resolve`.
    """

    def __init__(
        self, asked: Config, ranks: Ranks, dataset: Any = None, runs_model: bool = True
    ) -> None:
        """Work out the draft config. A `dataset` from Python takes the place of `data.path`."""
        ranks.require_agreement(flatten(asdict(asked)) | {_WORKERS: None}, "the config")
        self.asked, self.ranks = asked, ranks
        forget_teacher()
        self.draft = self._from_leader(partial(self._draft, dataset is not None, runs_model))
        data = self.draft.data
        self.given = None if dataset is None else DatasetSource(dataset, data, MOST_IMAGES)

    @cached_property
    def place(self) -> Place:
        return locate(self.draft.data.path, self.draft.data)

    @cached_property
    def index(self) -> Index:
        """The index of the images that are at `data.path` now, rather than a run's pinned one."""
        return open_index(self.place, self.draft.data)

    def resolve(self, kept: Values | None = None) -> Config:
        """Return a new run's final config: the draft, fitted to the dataset.

        The values in `kept` are used as they are, and are not adjusted to the dataset.
        """

        def final() -> Config:
            source, alone = self.given or self.index, Ranks(self.ranks.device)
            fitted = fitted_to(source, self.draft.derive(kept or {}))
            return with_measured_bands(source, self._with_rate_for_weights(fitted), alone)

        return self._from_leader(final)

    def _with_rate_for_weights(self, config: Config) -> Config:
        """Scale a pretrained student's learning rate to its weights, unless the user chose one."""
        is_chosen = {"optim.name", "optim.lr", "optim.backbone_lr_scale"} & config.named.keys()
        if is_chosen or not fine_tunes_a_student(config.preset_name, flatten(asdict(config))):
            return config
        tensors = self._weights().weights("query.backbone").values()
        typical = median(float(each.float().std()) for each in tensors if each.squeeze().ndim > 1)
        scale = backbone_lr_scale_for(typical, config.optim.backbone_lr_scale)
        return config.derive({"optim.backbone_lr_scale": scale})

    def take_weights(self) -> Pretrained:
        """Return the weights of `model.init`, and forget them so that their memory can be freed.

        Only rank 0 may call this.
        """
        weights = self._weights()
        self._weights.cache_clear()
        return weights

    def _from_leader(self, work: Callable[[], Config]) -> Config:
        config, named = self.ranks.on_leader(work), self.asked.named
        return config.override({_WORKERS: named[_WORKERS]}) if _WORKERS in named else config

    def _draft(self, has_dataset: bool, runs_model: bool) -> Config:
        stored = _of_stored_run(self.asked, has_dataset)
        config = stored or self.asked
        if not stored and config.train.minutes and "train.epochs" in config.named:
            raise UsageError(
                "Give a run's length as train.minutes or as train.epochs, not as both."
            )
        init, self._weights = config.model.init, cache(partial(load_init, config))
        has_recipe = stored or config.preset_name or config.origin.has_file
        if config.model.teacher and not (stored or config.preset_name):
            config = config.with_preset("distill")
        elif init and not has_recipe and lacks_head(self._weights(), config):
            config = _adapting(config)
        if init or runs_model:
            config = with_arch_of_weights(config, self._weights)
        _check_keys_of_teacher(config.model)
        if runs_model and not stored:
            config = _with_teacher(config)
        if runs_model:
            require_trainable(config)
        return config


def check_draft(request: Request) -> None:
    """Raise `UsageError` for settings that cannot work, before anything is compiled or written."""
    config, ranks = request.draft, request.ranks
    if request.given is None and (config.data.path or not RunFolder(config.out).is_a_run()):
        ranks.on_leader(lambda: request.place.kind)
    validate_backend(config.data, ranks.device)
    check_transform(config)
    require_installed(config.log.to)
    hardware = Hardware.of(ranks.device)
    require_runnable(config, ranks, hardware)
    dtype = choose_dtype(config, hardware, notes=[])
    ranks.require_agreement({"precision": str(dtype)}, "their hardware")


def config_as_in_pretrain(asked: Config, ranks: Ranks) -> Config:
    """Return the config that `pretrain` would run with, for the commands that time its step.

    Those commands need no dataset. The config is fitted to one only if `data.path` is set.
    """
    request = Request(asked, ranks)
    return request.resolve() if request.draft.data.path else request.draft


def show_adjusted(config: Config) -> None:
    """Print each key that the rules have changed from the preset's value, with the reason."""
    adjusted, optim = config.followed(), config.optim
    adjusted.pop("data.oversampling", None)  # Every new run sets it.
    if adjusted.pop("optim.scale_lr", None):
        scaled = optim.lr * config.train.batch_size / optim.base_batch_size
        adjusted["optim.lr"] = optim.lr, f"{scaled:.3g}"
    key = "optim.backbone_lr_scale"
    if key in {*adjusted, *config.origin.derived} and optim.backbone_lr_scale != 1:
        adjusted[key] = 1.0, f"{optim.backbone_lr_scale:.2g}"
    images = config.origin.dataset.images if config.origin.dataset else 0
    for key, (preset, value) in adjusted.items():
        why = why_adjusted(key, config.preset_name, flatten(asdict(config)), images)
        announce({"adjusted": f"{key} from {preset} to {value}, {why}"}, notes=())


def _of_stored_run(asked: Config, has_dataset: bool) -> Config | None:
    folder = RunFolder(asked.out)
    if not (asked.out and folder.is_continued_by(asked, has_dataset)):
        return None
    stored = folder.stored_config()
    if stored is None and (newest := read_newest(folder.checkpoints)):
        stored = Config.of_stored_run(newest.content.get("config", {}))
    if stored is None:
        return None
    # An empty `model.init` is ignored, since a resume cannot change where the run started.
    named = {key: value for key, value in asked.named.items() if key != "model.init" or value}
    return stored.override(named)


def _check_keys_of_teacher(model: ModelConfig) -> None:
    """Refuse a teacher's settings without a teacher, and a cache that is not a local folder."""
    local_path(model.teacher_cache, "--model.teacher_cache")
    for name in "teacher_arch", "teacher_size", "teacher_cache":
        if getattr(model, name) and not model.teacher:
            raise UsageError(f"model.{name} is set, but there is no teacher. Set --model.teacher.")


def _with_teacher(config: Config) -> Config:
    mechanism, teacher = config.moco.mechanism, config.model.teacher
    needs_one = required_method(mechanism).teacher is not None
    if needs_one and not teacher:
        raise UsageError(
            f"The method {mechanism} learns from a teacher. Set --model.teacher, such as "
            "hf-hub:facebook/dinov2-small."
        )
    if teacher and not needs_one:
        raise UsageError(
            f"The method {mechanism} would not use model.teacher. Use --preset distill or "
            "--preset distill-dense, or leave the teacher out."
        )
    return with_sizes_of_teacher(config) if teacher else config


def _adapting(asked: Config) -> Config:
    adapting, init = asked.with_preset("adapt"), asked.model.init
    if adapting == asked:  # The user has named every key in which the presets differ.
        return asked
    log.info(
        f"{init} has no projection head for the default recipe, so this run takes --preset adapt."
    )
    return adapting
