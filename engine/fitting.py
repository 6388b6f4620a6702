"""How a preset's values follow the dataset and the user's own keys. All the rules are here.

A key that the user named is never changed. No rule knows the number of ranks.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mocofast.engine.methods.registry import method_named

Values = dict[str, Any]

FOLLOWERS = (
    *("train.batch_size", "moco.bn_group_size", "moco.queue_size", "optim.scale_lr"),
    *("train.epochs", "optim.warmup_epochs", "optim.head_only_epochs"),
    *("data.order", "data.streams", "data.oversampling"),
)
ONLY_FOR_RESNETS = ("model.stem", "model.zero_init_residual")

_SMALLEST_BATCH, _STEPS_AN_EPOCH = 16, 8
_WARMUP_EPOCHS = 5  # For a rate that grew with the batch (Goyal et al., 2017).
# A schedule that changes once an epoch would hardly lower the learning rate in a shorter run.
_FEWEST_EPOCHS_FOR_STEPS = 10
_ADAPT_STEPS, _ADAPT_HEAD_STEPS = 150, 30
# A stream reads 128 neighbours, so this makes a window a tenth of the dataset.
_IMAGES_A_STREAM, _FEWEST_STREAMS, _ENOUGH_STREAMS = 1280, 16, 1024


class Dataset(NamedTuple):
    """What the rules know of it."""

    images: int
    is_remote_shards: bool = False


def fit(preset: Values, named: Mapping[str, Any], name: str, dataset: Dataset | None) -> Values:
    """All keys' values. With no `dataset`, only those follow that would otherwise be refused."""
    values, images = preset | dict(named), dataset.images if dataset else None

    def follow(changes: Values) -> None:
        values.update({key: value for key, value in changes.items() if key not in named})

    follow({"train.batch_size": _batch(values, named, images)})
    follow({"moco.bn_group_size": _group(values, preset, images)})
    follow({"moco.queue_size": _queue(values, images)})
    if values["data.channels"] != 3:  # Until a new run has measured them.
        follow({"augment.mean": (0.5,), "augment.std": (0.25,)})
    if not (dataset and images):
        return values
    follow({"data.oversampling": 1.0})  # Stored runs that lack the key keep their whole images.
    if dataset.is_remote_shards:
        follow({"data.order": "shards"})
    if values["data.order"] == "shards" and values["data.streams"] is None:
        values["data.streams"] = _streams(values["train.batch_size"], images)
    if name == "adapt":
        steps_per_epoch = max(1, images // values["train.batch_size"])
        epochs = max(values["train.epochs"], math.ceil(_ADAPT_STEPS / steps_per_epoch))
        follow({"train.epochs": epochs})
        head_only = math.ceil(_ADAPT_HEAD_STEPS / steps_per_epoch)
        follow({"optim.head_only_epochs": min(head_only, _half(values["train.epochs"]))})
    if not {"optim.lr", "optim.scale_lr"} & named.keys():
        follow(_rate(values))
    if values["optim.warmup_epochs"] >= values["train.epochs"]:  # It would never end.
        follow({"optim.warmup_epochs": _half(values["train.epochs"])})
    return values


def values_for_length(values: Values, epochs: float, steps_per_epoch: int) -> Values:
    """Return the keys that change when a fitted run gets another number of epochs.

    The warm-up and the training of the heads alone keep their shares, or they would fill a short
    run. The heads still get the steps that they need, up to half of the run.
    """
    share, head_only = epochs / values["train.epochs"], values["optim.head_only_epochs"]
    head_only = min(head_only, max(head_only * share, _ADAPT_HEAD_STEPS / steps_per_epoch))
    schedule = values["optim.schedule"]
    if schedule in ("cosine", "steps") and epochs < _FEWEST_EPOCHS_FOR_STEPS:
        schedule = "cosine_by_step"
    return {
        "train.epochs": epochs,
        "optim.schedule": schedule,
        "optim.warmup_epochs": values["optim.warmup_epochs"] * share,
        "optim.head_only_epochs": min(head_only, epochs / 2),
    }


def _half(epochs: float) -> float:
    """Return half of a run. A run of whole epochs gets whole epochs."""
    return epochs // 2 if isinstance(epochs, int) else epochs / 2


def _keys_an_image(values: Values) -> int:
    """How many enter the queue."""
    method = method_named(values["moco.mechanism"])
    return method.paired_views(values["moco.symmetric"]) if method.negatives == "queue" else 0


def _shuffles_groups(values: Values) -> bool:
    return not method_named(values["moco.mechanism"]).synchronises_bn


def _batch(values: Values, named: Mapping[str, Any], images: int | None) -> int:
    """Halved until an epoch has some steps, since each epoch leaves its last part out."""
    batch: int = values["train.batch_size"]
    group: int = named.get("moco.bn_group_size", 2)
    smallest = max(_SMALLEST_BATCH, group * (2 if _shuffles_groups(values) else 1))
    while images and images < _STEPS_AN_EPOCH * batch and batch >= 2 * smallest:
        batch //= 2
    queue = named.get("moco.queue_size", math.inf)
    while batch > (images or batch) or _keys_an_image(values) * batch > queue:
        batch //= 2
    return max(group, batch - batch % group)


def _group(values: Values, preset: Values, images: int | None) -> int:
    """The divisor of the batch that is nearest to the preset's group."""
    batch: int = values["train.batch_size"]
    wanted = preset["moco.bn_group_size"]
    if not _shuffles_groups(values) and wanted == preset["train.batch_size"]:
        return batch  # Synchronised, as in v3.
    # In a single group the shuffle does nothing, and the keys leak through BatchNorm.
    fewest = 2 if images and _shuffles_groups(values) else 1
    sizes = [size for size in range(2, min(batch // fewest, 8 * wanted) + 1) if batch % size == 0]
    return min(sizes, key=lambda size: abs(math.log(size / wanted)), default=batch)


def _queue(values: Values, images: int | None) -> int:
    """At most half of the images, or an image's own old keys would often be its negatives."""
    queue: int = values["moco.queue_size"]
    if images and method_named(values["moco.mechanism"]).negatives in ("queue", "bank"):
        queue = min(queue, 2 ** max(0, images.bit_length() - 2))
    return max(queue, _keys_an_image(values) * int(values["train.batch_size"]))


def _streams(batch: int, images: int) -> int:
    """If they are a multiple of the batch, each rank meets only runs of its own."""
    streams = max(_FEWEST_STREAMS, images // _IMAGES_A_STREAM)
    if 2 * streams <= batch:
        return streams
    return batch * min(round(streams / batch), math.ceil(_ENOUGH_STREAMS / batch))


def _rate(values: Values) -> Values:
    """In proportion to the batch."""
    batch, base = values["train.batch_size"], values["optim.base_batch_size"]
    changes: Values = {"optim.scale_lr": True} if batch != base else {}
    if batch > base and not values["optim.warmup_epochs"]:
        changes["optim.warmup_epochs"] = min(_WARMUP_EPOCHS, math.ceil(values["train.epochs"] / 10))
    return changes
