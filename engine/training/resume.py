"""Opening a new or resumed run: finding its dataset and checkpoint, and checking that they match.

A run pins the index of its dataset, which means that it keeps that list of images in its own
folder.
"""

import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from mocofast.base.errors import UsageError
from mocofast.base.urls import public_location
from mocofast.data.dataset import FROM_PYTHON
from mocofast.data.index.cache import open_index
from mocofast.data.index.changes import changed_images
from mocofast.data.index.index import Index
from mocofast.data.readers.kinds import is_image
from mocofast.data.readers.records import describe_ignored
from mocofast.data.source import Fingerprint, Source
from mocofast.data.survey import check_dataset
from mocofast.engine.checkpoint.files import (
    Checkpoint,
    read_checkpoint,
    read_newest,
    set_aside,
    step_of,
)
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import BEFORE_THE_KEY, OPTIONS, Config, flatten
from mocofast.engine.fitting import FOLLOWERS
from mocofast.engine.inputs import BAND_KEYS
from mocofast.engine.models.fixed_input import outputs_agree
from mocofast.engine.teacher.loading import teacher_of
from mocofast.engine.training.settings import Request
from mocofast.engine.weights.initial import load_init
from mocofast.engine.weights.module_checks import require_same_module

_REMEDY = "Restore that to continue the run, or use another --out (--model.init keeps its weights)."

_LARGEST_GROUP = 0.9  # As a share of the dataset.
_FROM_WEIGHTS = ("model.arch", "model.stem", "data.channels", "augment.mean", "augment.std")
_FROM_TEACHER = ("model.teacher_size", "moco.dim", "moco.patch_dim")


@dataclass
class History:
    """Facts about a run's past that each checkpoint passes on to the next.

    Checkpoints of earlier releases have none of them.
    """

    preset: str = ""
    init_digest: str = ""
    # The steps at which the run had finished before it was extended.
    finished_steps: list[int] = field(default_factory=list)
    healthy_step: int | None = None  # The step of the newest checkpoint with no sign of collapse.
    healthy_norm: float | None = None  # The weights' norm when last healthy. See `CollapseWatch`.
    teacher_digest: str = ""
    # The teacher's features for a fixed input.
    teacher_output: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, content: dict[str, Any]) -> "History":
        step, train = content["step"], Config.of_stored_run(content["config"]).train
        history = cls(**content.get("history", {"healthy_step": step}))
        if step == train.total_steps(content["dataset"]["samples"] // train.batch_size):
            history.finished_steps.append(step)
        return history


def open_run(
    request: Request, folder: RunFolder, extend: bool
) -> tuple[Config, Source, dict[str, Any] | None]:
    """Return the run's final config, its dataset, and the checkpoint to continue from, if any."""
    ranks = request.ranks
    # Rank 0 keeps what it has opened. The other ranks open the same files once it has checked them.
    source: Source | None = None
    content: dict[str, Any] | None = None

    def find_checkpoint() -> Path | None:
        nonlocal source, content
        if (checkpoint := read_newest(folder.checkpoints)) is None:
            _refuse_foreign_weights(folder)
            _refuse_lost_checkpoints(folder)
            return None
        source, content = _continued(request, folder, checkpoint, extend), checkpoint.content
        return checkpoint.path

    def admit_dataset() -> None:
        nonlocal source
        source = request.given or request.index
        check_dataset(source, config.data)
        require_one_batch(source, config)
        if config.moco.pairs_views:
            _require_negatives(source)
        if isinstance(source, Index):
            source = source.pin(folder.index)

    if path := ranks.on_leader(find_checkpoint):
        content = content or read_checkpoint(path, verify=False)
        config = with_growth_kept(request.draft, content)
    else:
        config = request.resolve()
        ranks.on_leader(admit_dataset)

    if request.given is None:
        ranks.require_agreement({"sees index.pt": folder.index.exists()}, "the shared run folder")
        place = public_location(config.data.path)
        ranks.require_agreement({"exists": os.path.exists(place)}, "the dataset")
        source = source or open_index(request.place, config.data, pinned=folder.index)
        digests = {f"digest of sampled file {n}": d for n, d in enumerate(source.probe_digests())}
        ranks.require_agreement(digests, f"the dataset at {place}")
    else:
        source = request.given
        ranks.require_agreement({"digest": source.fingerprint["names_digest"]}, "the dataset")
    if content:
        _keep_groups_of_run(source, content["dataset"], config)
    return config, source, content


def with_growth_kept(config: Config, content: dict[str, Any]) -> Config:
    """Return the config, set so that the resolution grows at the same steps as in the stored run.

    Those steps stay the same even if the run is extended to more epochs. `content` is its
    checkpoint.
    """
    return config.derive({"train.growth_epochs": _growth_epochs(config, content)})


def _growth_epochs(config: Config, content: dict[str, Any]) -> float | None:
    then = Config.of_stored_run(content["config"]).train
    is_extended = bool(then.growth) and config.train.epochs > then.epochs
    return then.growth_epochs or (then.epochs if is_extended else None)


def _keep_groups_of_run(source: Source, then: Fingerprint, config: Config) -> None:
    """Make `source` use the same groups of related images that the stored run has trained on.

    `then` is the run's stored fingerprint of its dataset. Raise `UsageError` if the groups have
    changed.
    """
    if source.groups is None:
        return
    digest = then.get("groups")
    if digest != source.groups.digest:
        # A run whose first checkpoints had no digest treated missing values, such as `NA`, as the
        # names of groups of related images.
        source.groups = source.groups.with_missing_values_as_groups()
    if digest not in (None, source.groups.digest):
        raise UsageError(
            f"{config.out} has another dataset:",
            f"  {source.location} puts other images together by {config.data.group_column!r}",
            _REMEDY,
        )


def _continued(request: Request, folder: RunFolder, checkpoint: Checkpoint, extend: bool) -> Source:
    """Check that the run may continue from this checkpoint, and return its dataset."""
    config, stored = request.draft, folder.stored_config()
    # A job that extended the run may have been killed before its first checkpoint.
    is_extended = stored is not None and stored.train.epochs == config.train.epochs
    _check_recipe(config, request.asked, checkpoint, may_be_longer=extend or is_extended)
    require_same_module(config.model.arch, checkpoint.content, config.out)
    if request.asked.model.init:
        _check_init(config, checkpoint.content)
    if config.moco.method.teacher:
        _check_teacher(config, checkpoint.content)
    then = checkpoint.content["dataset"]
    if request.given or then["source"].startswith(FROM_PYTHON):
        source = _same_from_python(config, request.given, then)
    else:
        source = _same_dataset(request, folder, then)
    # A run that has trained on these images may go on, flat as they may be.
    check_dataset(source, config.data, refuse_flat=False)
    set_aside(folder.checkpoints, step_of(checkpoint.path), ".damaged")
    return source


def _require_negatives(source: Source) -> None:
    """Raise `UsageError` if one group of related images holds nearly the whole dataset.

    Related images are not each other's negatives, so almost no image would then have any.
    """
    too_many = math.floor(_LARGEST_GROUP * len(source)) + 1
    if source.groups and source.groups.has_a_group_of(too_many):
        raise UsageError(
            f"Over {_LARGEST_GROUP:.0%} of the images of {source.location} are in one group of "
            f"{source.groups.origin}, so almost none would have a negative. Use another "
            "data.group_column, or leave the value blank for images whose group is not known."
        )


def require_one_batch(source: Source, config: Config) -> None:
    if len(source) < config.train.batch_size:
        ignored = source.ignored if isinstance(source, Index) else {}
        raise UsageError(
            f"{source.location} has {len(source)} images, fewer than one batch of "
            f"{config.train.batch_size}. {describe_ignored(ignored)}"
            "Add images, or lower train.batch_size."
        )


def _weights_only(path: Path) -> UsageError:
    return UsageError(
        f"{path} lacks the optimizer, queue or data position that a resume needs. To start a new "
        f"run from its weights, use --model.init {path} with another --out."
    )


def _refuse_foreign_weights(folder: RunFolder) -> None:
    for pattern in ("*.pt", "*.pth", "*.tar"):
        if path := next(folder.checkpoints.glob(pattern), None):
            raise _weights_only(path)


def _refuse_lost_checkpoints(folder: RunFolder) -> None:
    has_trained = folder.metrics.is_file() and folder.metrics.stat().st_size > 0
    if (has_trained or folder.finished.exists()) and not folder.unsaved.exists():
        raise UsageError(
            f"{folder.path} holds the record of a run, but {folder.checkpoints} has no checkpoint. "
            "Put them back to continue it. For a new run, use another --out or delete this one."
        )


def _check_recipe(
    config: Config, asked: Config, checkpoint: Checkpoint, may_be_longer: bool
) -> None:
    # Only a checkpoint with the full training state has the meters.
    if "meters" not in checkpoint.content.get("tensors", ()):
        raise _weights_only(checkpoint.path)
    then = flatten(asdict(Config.of_stored_run(checkpoint.content["config"])))
    now = flatten(asdict(config))
    if asked.preset_name not in ("", History.of(checkpoint.content).preset):
        # Naming another preset asks for all of its values, except those that a new run would have
        # taken from the dataset, the initial weights or the teacher.
        taken = (*FOLLOWERS, *BEFORE_THE_KEY, *(_FROM_WEIGHTS if then["model.init"] else ()))
        taken += ("optim.schedule",) if then["train.minutes"] else ()
        taken += _FROM_TEACHER if then["model.teacher"] else ()
        taken += BAND_KEYS if then["data.channels"] != 3 else ()
        now |= {key: value for key, value in flatten(asdict(asked)).items() if key not in taken}
    if "value_range" not in checkpoint.content["config"]["data"]:
        then["data.value_range"] = config.data.value_range  # The run could not have set one.
    if now["train.growth_epochs"] in (None, _growth_epochs(config, checkpoint.content)):
        then["train.growth_epochs"] = now["train.growth_epochs"]  # `with_growth_kept` sets it.
    is_longer = now["train.epochs"] > then["train.epochs"]
    if is_longer and may_be_longer:
        then["train.epochs"] = now["train.epochs"]
    differences = [
        f"  {key}: was {then[key]}, now {now[key]}"
        for key, spec in OPTIONS.items()
        if spec.metadata["recipe"] and then[key] != now[key]
    ]
    if is_longer and not may_be_longer:
        differences.append("`mocofast pretrain --extend` allows more epochs.")
    if differences:
        raise UsageError(f"{config.out} has another recipe:", *differences, _REMEDY)


def _check_init(config: Config, content: dict[str, Any]) -> None:
    """Raise `UsageError` if `model.init` holds other weights than the stored run started from.

    The original weights may have been moved or deleted since.
    """
    then = Config.of_stored_run(content["config"])
    digest = History.of(content).init_digest or _digest_if_readable(then)
    if config.model.init == then.model.init:
        is_same = _digest_if_readable(config) in (digest, "")
    else:
        is_same = load_init(config).digest() == digest
    if not is_same:
        raise UsageError(
            f"{config.out} did not start from the weights that are now in {config.model.init}, "
            f"but from {then.model.init or 'random ones'}. Leave --model.init out to continue "
            "the run, or use another --out."
        )


def _check_teacher(config: Config, content: dict[str, Any]) -> None:
    """Raise `UsageError` if the teacher differs from the one that the stored run began with.

    A cached teacher may have been deleted since, because the run keeps its features.
    """
    try:
        teacher_of(config)
    except UsageError:
        is_as_before = config.model.teacher == content["config"]["model"]["teacher"]
        if config.moco.method.teacher == "cached" and is_as_before:
            return
        raise
    require_same_teacher(config, History.of(content))


def require_same_teacher(config: Config, history: History) -> None:
    teacher = teacher_of(config)
    gives_the_same = outputs_agree(torch.tensor(history.teacher_output), teacher.output)
    if teacher.digest != history.teacher_digest or not gives_the_same:
        raise UsageError(
            f"{config.out} has another teacher: {config.model.teacher} is not the network that "
            "the run began with.",
            _REMEDY,
        )


def _digest_if_readable(config: Config) -> str:
    try:
        return load_init(config).digest() if config.model.init else ""
    except UsageError:
        return ""


def _same_from_python(config: Config, given: Source | None, then: Fingerprint) -> Source:
    """Return the dataset `given` from Python, after checking that it is the stored run's.

    Its images have no names, so every image that the fingerprint samples must be unchanged.
    """
    if given is None:
        raise UsageError(
            f"{config.out} trains on {then['source']}, which came from Python. Continue it there, "
            "with mocofast.pretrain(config, dataset=...)."
        )
    now = given.fingerprint
    if now["names_digest"] != then["names_digest"]:
        raise UsageError(
            f"{config.out} has another dataset:",
            f"  was {then['source']}: {then['samples']} images",
            f"  now {now['source']}: {now['samples']} images, with other content or order",
            _REMEDY,
        )
    return given


def _same_dataset(request: Request, folder: RunFolder, then: Fingerprint) -> Index:
    """Return the index of a resumed run's dataset, or raise `UsageError` if it is another one.

    At its old path, a dataset may gain and lose files, since the run keeps its pinned list of
    images. At a new path, it must list the same images.
    """
    config, file = request.draft, folder.index
    pinned = open_index(request.place, config.data, pinned=file) if file.exists() else None
    index = pinned if pinned and not pinned.has_moved else request.index
    is_other = index.fingerprint["names_digest"] != then["names_digest"]
    if is_other and pinned and _listed_by_old_rules(pinned, then):
        index = pinned
    difference = None
    if index.fingerprint["names_digest"] != then["names_digest"]:
        difference = f"{len(index)} images under other names"
    elif pinned and index is not pinned and (count := changed_images(pinned, index)):
        difference = f"other content in {count} image{'s' * (count > 1)}"
    else:
        # A few files may have been repaired or lost. If most have changed, it is another dataset.
        pairs = zip(then["probes"], index.probe_digests(), strict=True)
        same = [old == new for old, new in pairs if old and new]
        if same.count(False) > same.count(True):
            difference = f"other content in {same.count(False)} of {len(same)} sampled files"
    if difference:
        raise UsageError(
            f"{config.out} has another dataset:",
            f"  was {then['source']}: {then['samples']} images",
            f"  now {index.location}: {difference}",
            _REMEDY,
        )
    # This refuses changed groups of related images before the index is pinned.
    _keep_groups_of_run(index, then, config)
    return index if index is pinned else index.pin(file)


def _listed_by_old_rules(pinned: Index, then: Fingerprint) -> bool:
    """Return whether a run may keep its `pinned` index, which older rules of listing made.

    Version 1 of the index took a shard's masks, and a list's header line, for images. Versions 1
    and 2 ignored HEIC and DICOM. Once such a dataset has moved, listing it again gives other
    images. Its run keeps the old list if the sampled files are all in their places.
    """
    is_folder_of_images = pinned.place.kind == "folder" and not pinned.shards
    is_old_list = pinned.is_version_1 and not is_folder_of_images
    is_old_list |= any(map(is_image, pinned.ignored))
    return is_old_list and pinned.probe_digests() == then["probes"]
