"""The rules that adjust a preset's values to the dataset and to the keys that the user has set.

A key that the user set is never changed. No rule depends on the number of ranks.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mocofast.engine.methods.registry import method_named

Values = dict[str, Any]

# The keys that the rules may adjust in any preset.
FOLLOWERS = (
    *("train.batch_size", "moco.bn_group_size", "moco.queue_size", "optim.scale_lr"),
    *("train.epochs", "optim.warmup_epochs", "optim.head_only_epochs"),
    *("data.order", "data.streams", "data.oversampling"),
)
ONLY_FOR_RESNETS = ("model.stem", "model.zero_init_residual")

_SMALLEST_BATCH, _STEPS_AN_EPOCH = 16, 8
_WARMUP_EPOCHS = 5  # For a learning rate that was raised with the batch size (Goyal et al., 2017).
# A schedule that changes once an epoch would hardly lower the learning rate in a shorter run.
_FEWEST_EPOCHS_FOR_STEPS = 10
_ADAPT_STEPS, _ADAPT_HEAD_STEPS = 150, 30
# A pretrained student that distils fewer images than this learns their targets by heart, and
# forgets its own features, unless its backbone hardly moves.
_FEW_IMAGES, _VERY_FEW_IMAGES = 2000, 300
# The size of a typical weight in `timm/resnet18.a1_in1k`, for which the learning rates were chosen.
_REFERENCE_WEIGHT = 0.24
# A stream reads 128 consecutive images, so this makes a shuffling window a tenth of the dataset.
_IMAGES_A_STREAM, _FEWEST_STREAMS, _ENOUGH_STREAMS = 1280, 16, 1024


class Dataset(NamedTuple):
    """The facts about a dataset on which the rules depend."""

    images: int
    is_remote_shards: bool = False


def fit(preset: Values, named: Mapping[str, Any], name: str, dataset: Dataset | None) -> Values:
    """Return the value of every key, for the preset `name` and the keys that the user has `named`.

    Without a `dataset`, the rules that depend on its size are left out.
    """
    values, images = preset | dict(named), dataset.images if dataset else None

    def follow(changes: Values) -> None:
        values.update({key: value for key, value in changes.items() if key not in named})

    is_tuned = fine_tunes_a_student(name, values) and "optim.name" not in named
    if is_tuned:
        fine_tuning = {"optim.name": "adamw", "optim.weight_decay": 0.05}
        follow(fine_tuning | {"train.epochs": 20, "train.growth": ()})
    follow({"train.batch_size": _batch(values, named, images)})
    follow({"moco.bn_group_size": _group(values, preset, images)})
    follow({"moco.queue_size": _queue(values, images)})
    if values["data.channels"] != 3:  # A new run then measures the normalisation on its images.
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
        follow({"optim.head_only_epochs": _head_only_epochs(values, images)})
    if is_tuned:
        follow(_for_a_pretrained_student(values, images))
    elif not {"optim.lr", "optim.scale_lr"} & named.keys():
        follow(_rate(values))
    if values["optim.warmup_epochs"] >= values["train.epochs"]:  # The warm-up would never end.
        follow({"optim.warmup_epochs": _half(values["train.epochs"])})
    return values


def fine_tunes_a_student(name: str, values: Values) -> bool:
    """Return whether the preset `name` distils into a student that starts from `model.init`."""
    return name.startswith("distill") and bool(values["model.init"])


def _for_a_pretrained_student(values: Values, images: int) -> Values:
    """Return AdamW's learning rate, and what protects the student if there are few images."""
    gentleness = min(1, images / _VERY_FEW_IMAGES)
    if method_named(values["moco.mechanism"]).dense:  # Each image gives it hundreds of targets.
        return {"optim.lr": 0.004, "optim.backbone_lr_scale": gentleness}
    share_of_batch = min(1, values["train.batch_size"] / values["optim.base_batch_size"])
    changes: Values = {"optim.lr": round(0.006 * math.sqrt(share_of_batch), 5)}
    if images < _FEW_IMAGES:
        changes |= {"model.freeze_bn": True, "optim.backbone_lr_scale": 0.1 * gentleness}
        changes["optim.head_only_epochs"] = _head_only_epochs(values, images)
    return changes


def backbone_lr_scale_for(typical_weight: float, fitted_scale: float) -> float:
    """Return `optim.backbone_lr_scale` for a pretrained student whose weights have this size.

    AdamW's steps do not depend on the size of the weights, which differs tenfold between published
    networks. This scale makes each step change the weights by the same share.
    """
    return float(f"{fitted_scale * min(1, typical_weight / _REFERENCE_WEIGHT):.2g}")


def _head_only_epochs(values: Values, images: int) -> float:
    """Return the epochs that give new heads enough steps, but at most half of the run."""
    steps_per_epoch = max(1, images // values["train.batch_size"])
    return min(math.ceil(_ADAPT_HEAD_STEPS / steps_per_epoch), _half(values["train.epochs"]))


def why_adjusted(key: str, name: str, values: Values, images: int) -> str:
    """Return the reason that a run prints for a key that the rules have adjusted."""
    to_dataset = f"to suit a dataset of {images:,} images"
    to_batch = f"to suit a batch of {values['train.batch_size']}"
    reasons = {
        **dict.fromkeys(("train.batch_size", "moco.queue_size", "data.streams"), to_dataset),
        **dict.fromkeys(("model.freeze_bn", "optim.head_only_epochs"), to_dataset),
        **dict.fromkeys(ONLY_FOR_RESNETS, "because the backbone is not one of our ResNets"),
        **dict.fromkeys(("augment.mean", "augment.std"), "because the images are not RGB"),
        "moco.bn_group_size": to_batch,
        "optim.warmup_epochs": "to suit the learning rate and the run's length",
        "optim.backbone_lr_scale": "to suit the size of the student's weights and of the dataset",
        "data.order": "because the shards are remote",
    }
    if fine_tunes_a_student(name, values):
        return reasons.get(key, "because the student is pretrained")
    return reasons.get(key, to_batch if key == "optim.lr" else to_dataset)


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
    """Return how many keys of each image enter the queue in one step."""
    method = method_named(values["moco.mechanism"])
    return method.paired_views(values["moco.symmetric"]) if method.negatives == "queue" else 0


def _shuffles_groups(values: Values) -> bool:
    return not method_named(values["moco.mechanism"]).synchronises_bn


def _batch(values: Values, named: Mapping[str, Any], images: int | None) -> int:
    """Return the batch size, halved until an epoch has enough steps.

    Each epoch leaves out the images that fill no whole batch, and that share must stay small.
    """
    batch: int = values["train.batch_size"]
    group: int = named.get("moco.bn_group_size", 2)
    smallest = max(_SMALLEST_BATCH, group * (2 if _shuffles_groups(values) else 1))
    # A dense step is costly and has many targets, so more and smaller steps serve it better.
    steps = _STEPS_AN_EPOCH * (2 if method_named(values["moco.mechanism"]).dense else 1)
    while images and images < steps * batch and batch >= 2 * smallest:
        batch //= 2
    queue = named.get("moco.queue_size", math.inf)
    while batch > (images or batch) or _keys_an_image(values) * batch > queue:
        batch //= 2
    return max(group, batch - batch % group)


def _group(values: Values, preset: Values, images: int | None) -> int:
    """Return the BatchNorm group size: the divisor of the batch nearest to the preset's size."""
    batch: int = values["train.batch_size"]
    wanted = preset["moco.bn_group_size"]
    if not _shuffles_groups(values) and wanted == preset["train.batch_size"]:
        return batch  # BatchNorm is synchronised over the whole batch, as in MoCo v3.
    # In a single group the shuffle does nothing, and the keys leak through BatchNorm.
    fewest = 2 if images and _shuffles_groups(values) else 1
    sizes = [size for size in range(2, min(batch // fewest, 8 * wanted) + 1) if batch % size == 0]
    return min(sizes, key=lambda size: abs(math.log(size / wanted)), default=batch)


def _queue(values: Values, images: int | None) -> int:
    """Return the queue size, which is at most half of the number of images.

    In a longer queue, an image's own old keys would often be among its negatives.
    """
    queue: int = values["moco.queue_size"]
    if images and method_named(values["moco.mechanism"]).negatives in ("queue", "bank"):
        queue = min(queue, 2 ** max(0, images.bit_length() - 2))
    return max(queue, _keys_an_image(values) * int(values["train.batch_size"]))


def _streams(batch: int, images: int) -> int:
    """Return `data.streams`, the number of places in the shards that are read at a time.

    If that is a multiple of the batch size, no two ranks read the same consecutive images.
    """
    streams = max(_FEWEST_STREAMS, images // _IMAGES_A_STREAM)
    if 2 * streams <= batch:
        return streams
    return batch * min(round(streams / batch), math.ceil(_ENOUGH_STREAMS / batch))


def _rate(values: Values) -> Values:
    """Return the keys that scale the learning rate with the batch size, with any warm-up."""
    batch, base = values["train.batch_size"], values["optim.base_batch_size"]
    changes: Values = {"optim.scale_lr": True} if batch != base else {}
    if batch > base and not values["optim.warmup_epochs"]:
        changes["optim.warmup_epochs"] = min(_WARMUP_EPOCHS, math.ceil(values["train.epochs"] / 10))
    return changes
