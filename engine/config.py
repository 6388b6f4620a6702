"""The config of a run: its keys, their checks, and how a preset and the user's keys combine.

This module does not import torch, so that `--help` is instant.
"""

import re
from collections.abc import Mapping
from dataclasses import Field, InitVar, asdict, dataclass, field, fields, replace
from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, get_args

import yaml

from mocofast.base.errors import UsageError
from mocofast.base.options import Section, option
from mocofast.base.urls import public_location
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.engine.fitting import ONLY_FOR_RESNETS, Dataset, Values, fit
from mocofast.engine.growth import Growth, SizeSchedule, require_valid, shares_of_compute
from mocofast.engine.methods.registry import BUILT_IN, method_named

if TYPE_CHECKING:
    from mocofast.engine.methods.method import Method

PRESETS = (
    "v1",
    "v2",
    "v3",
    "v3-vit-s",
    "adapt",
    "distill",
    "distill-dense",
    "cifar10",
    "cifar10-cpu",
    "v3-cpu",
    "fast",
    "fast-cpu",
    "fast-moco",
)
RESNETS = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnet50x2", "resnet50x4", "resnet8"),
)
_ARCHS = (*RESNETS, "vit_small", "vit_base", "auto")
_OTHER_ARCH = re.compile(r"(timm/|transformers/|python:).*|import:[\w.]+:[\w.]+", re.DOTALL)
DATASET_KEYS = ("data.path", "data.root", "monitor.train", "monitor.val")
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Features = Literal["pooled", "head"]
_LONGEST_STORED_KEY = 512
# A stored run that lacks one of these keys takes the value here, and not the key's default. That is
# how the release that stored it behaved.
BEFORE_THE_KEY = {"data.tiff_channels": "first"}
TrackerName = Literal["tensorboard", "wandb", "mlflow"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    section = "model"

    arch: str = option(
        "resnet50",
        f"the backbone's architecture: {', '.join(_ARCHS[:-1])}; timm/NAME or "
        "timm/NAME(KEY=VALUE, ...) for any timm model; or import:MODULE:FUNCTION for your own. "
        "`auto` takes the architecture and the input normalisation from the weights in model.init",
    )
    stem: Literal["imagenet", "cifar"] = option(
        "imagenet",
        "the first layers of a ResNet. `imagenet` is the usual 7 x 7 convolution and max-pool. "
        "`cifar` is a 3 x 3 convolution with no max-pool, whose stride is 1, or 2 in resnet8",
    )
    head: Literal["linear", "mlp", "none"] = option(
        "mlp",
        "the projection head on top of the backbone. MoCo v3 uses its own head and a predictor in "
        "place of `linear` or `mlp`. With `none`, v3's loss takes the backbone's standardised "
        "features, whatever moco.dim is",
    )
    head_width: int | None = option(
        None,
        "the width of the hidden layers in the projection head and the predictor; by default, the "
        "width of the backbone's features",
        low=1,
        high=2**15,
    )
    drop_path: float | None = option(
        None, "the drop rate of stochastic depth, for timm's models and the ViTs", low=0, high=0.9
    )
    zero_init_residual: bool | None = option(
        None,
        "start each ResNet block as the identity, by zeroing its last BatchNorm scale. By default "
        "this is on for MoCo v3, and for a ResNet that is named as timm/NAME",
    )
    freeze_bn: bool = option(
        False,
        "make the backbone's BatchNorm layers use their stored running statistics, and never "
        "update those",
    )
    init: str = option(
        "",
        "the weights that a new run starts from: a run folder, a file, FILE:KEY for one network "
        "inside a file, or hf-hub:NAME",
        recipe=False,
    )
    teacher: str = option(
        "",
        "a frozen network that the backbone learns to imitate (distillation): weights in any form "
        "that model.init takes, or import:MODULE:FUNCTION. With no --preset, setting it selects "
        "the preset `distill`",
        recipe=False,
    )
    teacher_arch: str = option(
        "",
        "the teacher's architecture, given like model.arch. It is needed if the teacher's file is "
        "a plain state dict that does not identify its network",
        recipe=False,
    )
    teacher_size: int | None = option(
        None,
        "the resolution at which the teacher sees an image, in pixels per side; by default, the "
        "teacher's own resolution, or data.image_size if the teacher is your own module, but at "
        "most 224",
        low=8,
        high=2048,
    )
    teacher_cache: str = option(
        "",
        "the folder in which the teacher's features are cached for later runs; by default, a "
        "folder in ~/.cache/mocofast",
        recipe=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arch not in _ARCHS and not _OTHER_ARCH.fullmatch(str(self.arch)):
            raise UsageError(
                f"model.arch is {self.arch!r}. Choose timm/NAME, import:MODULE:FUNCTION, or one "
                f"of: {', '.join(_ARCHS)}."
            )
        if self.drop_path and not self.is_timms:
            raise UsageError(f"model.drop_path is for timm's models, not for {self.arch}.")
        if self.drop_path and self.arch in RESNETS:
            raise UsageError(f"{self.arch} has no stochastic depth. Use timm/{self.arch}.")
        if self.zero_init_residual is not None and not self.resnet and self.arch != "auto":
            raise UsageError(f"model.zero_init_residual is for our ResNets, not for {self.arch}.")
        if self.stem != "imagenet" and not self.resnet and self.arch != "auto":
            raise UsageError(f"{self.arch} has no {self.stem} stem. Only the ResNets do.")

    @property
    def is_own(self) -> bool:
        """Whether the backbone is the user's own code.

        Its name is then `import:MODULE:FUNCTION`, or `python:CLASS` for a module passed in Python.
        """
        return self.arch.startswith(("import:", "python:"))

    @property
    def is_transformers(self) -> bool:
        return self.arch.startswith("transformers/")

    @property
    def is_timms(self) -> bool:
        """Whether the backbone is a timm model, or a built-in one, since those use timm's names."""
        return not (self.is_own or self.is_transformers)

    @property
    def untagged_arch(self) -> str:
        """The architecture's name without timm's tag for a set of weights, such as `.a1_in1k`."""
        return self.arch.partition(".")[0]

    @property
    def resnet(self) -> str | None:
        """The name of the built-in ResNet that implements the backbone, or None if none does.

        `resnet50` and `timm/resnet50` both give `resnet50`. With stochastic depth or with arguments
        in the name, timm's own model is used, and this is None.
        """
        name = self.untagged_arch.removeprefix("timm/")
        is_plain = not self.drop_path and "(" not in self.arch
        return name if name in RESNETS and is_plain else None

    @property
    def is_fused(self) -> bool:
        """Whether pretraining runs the backbone through the built-in ResNet's fused pass."""
        return self.resnet is not None and not self.freeze_bn

    @property
    def is_vit(self) -> bool:
        return self.arch.removeprefix("timm/").startswith("vit_")

    @property
    def has_bottlenecks(self) -> bool:
        return self.resnet not in (None, "resnet8", "resnet18", "resnet34")

    @property
    def width(self) -> float:
        """The backbone's width multiplier, such as 2 for `resnet50x2`. It is 1 for most models."""
        return {"resnet8": 0.5, "resnet50x2": 2, "resnet50x4": 4}.get(self.resnet or "", 1)


@dataclass(frozen=True, kw_only=True)
class MocoConfig(Section):
    section = "moco"

    mechanism: str = option(
        "moco",
        f"the pretraining method: {', '.join(BUILT_IN)}, or import:MODULE:CLASS for your own",
    )
    queue_size: int = option(
        65536,
        "the number of negatives in the queue, or drawn from the memory bank (K in the MoCo paper)",
        low=1,
        high=2**24,
    )
    momentum: float = option(
        0.999,
        "the momentum with which the key encoder follows the query encoder (m in the MoCo paper)",
        low=0,
        high=1,
    )
    momentum_schedule: Literal["constant", "cosine"] = option(
        "constant",
        "how the key encoder's momentum changes. `cosine` raises it from moco.momentum to 1 over "
        "the run",
    )
    temperature: float = option(0.2, "the softmax temperature of the contrastive loss", low=0.001)
    dim: int = option(
        128,
        "the dimension of a query or key vector (C in the MoCo paper). With a queue or a memory "
        f"bank, it is at most {_LONGEST_STORED_KEY}. With a teacher, it is the dimension of the "
        "teacher's features",
        low=1,
        high=8192,
    )
    patch_dim: int | None = option(
        None,
        "the dimension of the teacher's patch features, for dense distillation. A new run reads "
        "it from the teacher",
        low=1,
    )
    symmetric: bool = option(
        False,
        "use a symmetric loss: each of an image's two views serves as both query and key, and the "
        "two losses are summed",
    )
    bn_group_size: int = option(
        32,
        "the number of images in a BatchNorm group, over which the batch statistics are taken. A "
        "group that is the whole batch may span all ranks",
        low=2,
    )
    shuffle_bn: bool = option(
        True,
        "shuffle the key encoder's images among the BatchNorm groups, so that batch statistics "
        "cannot reveal a query's key",
    )
    bank_momentum: float = option(
        0.5,
        "the fraction of an image's vector in the memory bank that is kept when the vector is "
        "updated. It applies when moco.mechanism is `memory_bank`",
        low=0,
        high=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stores_negatives and self.dim > _LONGEST_STORED_KEY:
            raise UsageError(
                f"moco.dim is {self.dim}. With a {self.method.negatives}, use a number between 1 "
                f"and {_LONGEST_STORED_KEY}."
            )

    @property
    def method(self) -> type["Method"]:
        return method_named(self.mechanism)

    @property
    def views(self) -> int:
        """The number of an image's full-size views that serve as queries."""
        return self.method.paired_views(self.symmetric)

    @property
    def pairs_views(self) -> bool:
        """Whether the method makes exactly two views of each image.

        Only then can the second view be taken from a related image, as `data.group_column` asks.
        """
        return [crops.count for crops in self.method.views.values()] == [2]

    @property
    def stores_negatives(self) -> bool:
        return self.method.negatives in ("queue", "bank")

    @property
    def shuffles(self) -> bool:
        return self.shuffle_bn and bool(self.method.keys_from) and not self.method.synchronises_bn


@dataclass(frozen=True, kw_only=True)
class OptimConfig(Section):
    section = "optim"

    name: Literal["sgd", "lars", "adamw", "muon"] = option("sgd", "the optimizer")
    lr: float = option(0.03, "the peak learning rate", low=0)
    scale_lr: bool = option(
        False,
        "scale the learning rate with the batch size: multiply optim.lr by train.batch_size / "
        "optim.base_batch_size",
    )
    base_batch_size: int = option(
        256, "the batch size that optim.lr was chosen for, which optim.scale_lr scales from", low=1
    )
    warmup_epochs: float = option(
        0, "the number of epochs over which the learning rate rises linearly to its peak", low=0
    )
    schedule: Literal["cosine", "steps", "cosine_by_step", "fast_moco"] = option(
        "cosine",
        "how the learning rate decays. `steps` divides it by 10 at 60% and at 80% of the epochs. "
        "`cosine` changes it once an epoch. `cosine_by_step` changes it at every step, as MoCo v3 "
        "does. `fast_moco` is like `cosine_by_step`, but warms up from a quarter of the peak",
    )
    backbone_lr_scale: float = option(
        1.0, "the backbone's learning rate, as a multiple of optim.lr", low=0
    )
    vector_lr_scale: float = option(
        5.0,
        "with the Muon optimizer, the learning rate of parameters that are not matrices, such as "
        "biases, as a multiple of optim.lr",
        low=0,
    )
    constant_predictor_lr: bool = option(
        False, "keep the predictor head at the peak learning rate throughout the run"
    )
    max_grad_norm: float | None = option(
        None,
        "clip the gradient so that its norm over all parameters is at most this; by default, it "
        "is not clipped",
        low=1e-6,
    )
    head_only_epochs: float = option(
        0,
        "the number of epochs at the start in which only the heads train, and the backbone does "
        "not",
        low=0,
    )
    momentum: float = option(
        0.9, "the optimizer's momentum, or AdamW's first beta", low=0.001, high=1
    )
    weight_decay: float = option(
        1e-4,
        "the weight decay. LARS and Muon apply none to parameters that are not matrices, such as "
        "biases",
        low=0,
    )
    impl: Literal["auto", "fused", "torch", "apex"] = option(
        "auto",
        "the implementation of the optimizer's update: mocofast's fused kernel, stock torch, or "
        "NVIDIA's apex, which has only SGD",
        recipe=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.impl == "apex" and self.name != "sgd":
            raise UsageError(f"optim.impl=apex is only for sgd. Use auto for {self.name}.")
        if self.name == "adamw" and self.momentum == 1:
            raise UsageError("AdamW needs an optim.momentum below 1.")

    @property
    def backbone_has_own_rate(self) -> bool:
        return self.backbone_lr_scale != 1 or self.head_only_epochs > 0


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    section = "train"

    batch_size: int = option(256, "the number of images in a step, summed over all ranks", low=2)
    micro_batch_size: int | None = option(
        None,
        "the most images that pass through a device at a time, to save memory. It does not change "
        "the step's result, and must be a multiple of moco.bn_group_size",
        low=2,
        recipe=False,
    )
    epochs: int | float = option(
        200, "the length of the run, in passes over the dataset. It may be a fraction", low=1e-9
    )
    minutes: float | None = option(
        None,
        "a time budget in minutes, in place of train.epochs. A new run times a few steps, and "
        "sets its length so that the whole job takes about this long, including any teacher's "
        "pass over the images",
        low=0.01,
        high=10**6,
    )
    growth: Growth = option(
        (),
        "a schedule of growing resolutions, as pairs `[side, until]`. Views have the fraction "
        "`side` of data.image_size until the fraction `until` of the run's compute is spent. "
        "After the last pair they have the full resolution",
    )
    growth_epochs: int | float | None = option(
        None,
        "the number of epochs that the schedule of train.growth is spread over; by default, the "
        "whole run. --extend sets it, so that a longer run does not return to smaller views",
        low=1e-9,
    )
    seed: int = option(
        0,
        "the random seed for the initial weights, the order of the images, the augmentation and "
        "the BatchNorm shuffle",
        low=0,
        high=2**31 - 1,
    )
    precision: Precision = option(
        "auto",
        "the number format of activations and of matrix products. `auto` is bf16 on a device that "
        "has bf16 instructions, and otherwise fp16 on a GPU and fp32 on a CPU",
        recipe=False,
    )
    kernels: Literal["auto", "triton", "torch"] = option(
        "auto",
        "whether mocofast's Triton kernels or stock torch operations run. On a CPU, `triton` uses "
        "Triton's interpreter",
        recipe=False,
    )
    fold: Literal["auto", "always", "never"] = option(
        "auto",
        "whether BatchNorm is folded into the 1 x 1 convolutions of a ResNet's bottleneck blocks "
        "during training, for speed. `auto` folds in the stages where that is faster",
        recipe=False,
    )
    cuda_graph: bool | None = option(
        None,
        "capture the training step as a CUDA graph and replay it; by default, wherever that is "
        "possible",
        recipe=False,
    )
    log_every: int = option(
        50, "the number of steps between logged rows of metrics", low=1, recipe=False
    )
    checkpoint_every: int = option(
        1000, "the number of steps between checkpoints", low=1, recipe=False
    )
    keep_checkpoints: int = option(
        3, "how many of the newest checkpoints are kept", low=1, recipe=False
    )
    milestone_every: int | None = option(
        None,
        "also save a checkpoint every this many epochs, and never delete those",
        low=1,
        recipe=False,
    )
    stop_at_step: int | None = option(
        None,
        "save a checkpoint and exit after this step. The learning rate schedule stays that of the "
        "whole run",
        low=0,
        recipe=False,
    )
    max_bad_steps: int = option(
        10,
        "stop the run after this many steps in a row that gave non-finite values or collapsed "
        "features",
        low=1,
        recipe=False,
    )
    timeout_s: int = option(
        1800,
        "end the job if a rank does not respond for this many seconds",
        low=1,
        high=10**6,
        recipe=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid(self.growth)

    def total_steps(self, steps_per_epoch: int) -> int:
        return max(1, round(steps_per_epoch * self.epochs))


@dataclass(frozen=True, kw_only=True)
class MonitorConfig(Section):
    section = "monitor"

    train: str = option(
        "",
        "the labelled images among which the kNN monitor finds neighbours. Set it and monitor.val "
        "to measure kNN accuracy during pretraining",
        recipe=False,
    )
    val: str = option(
        "",
        "the labelled images that the kNN monitor classifies, by their neighbours in monitor.train",
        recipe=False,
    )
    every: int = option(
        1, "the number of epochs between the kNN monitor's measurements", low=1, recipe=False
    )
    features: Features = option(
        "pooled",
        "the features that the kNN monitor compares: the backbone's pooled output, or the "
        "projection head's output",
        recipe=False,
    )


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    section = "log"

    to: tuple[TrackerName, ...] = option(
        ("tensorboard",),
        "the list of experiment trackers that get each row of metrics, besides the run's "
        "metrics.jsonl",
        recipe=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.to, tuple) and all(n in get_args(TrackerName) for n in self.to)):
            names = ", ".join(get_args(TrackerName))
            raise UsageError(f"log.to is {self.to!r}. Give a list, of any of: {names}.")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The inputs from which a `Config` is built: a preset, the keys set on top of it, a dataset."""

    preset: str = ""  # The preset's name. It is empty if none was asked for, and `v2` then applies.
    has_file: bool = False  # Whether the user gave a config file.
    named: Mapping[str, Any] = field(default_factory=dict)  # The keys that the user set.
    derived: Mapping[str, Any] = field(default_factory=dict)  # The keys set by `Config.derive`.
    dataset: Dataset | None = None  # The dataset's size and kind, or None until they are known.
    # Every key's value when the config was built, to detect later changes. Empty means defaults.
    created_with: Mapping[str, Any] = field(default_factory=dict)

    def preset_values(self) -> Values:
        """Return the preset's value for every config key.

        If the backbone is not a built-in ResNet, the keys that only those have take their defaults.
        """
        values = _DEFAULTS | _read_preset(self.preset or "v2")
        given = {**values, **self.derived, **self.named}
        backbone = ModelConfig(arch=given["model.arch"], drop_path=given["model.drop_path"])
        if not backbone.resnet and backbone.arch != "auto":
            values |= {key: _DEFAULTS[key] for key in ONLY_FOR_RESNETS}
        return values

    def config(self) -> "Config":
        preset, settled = self.preset_values(), {**self.derived, **self.named}
        _sections(preset | settled)  # This checks each value before `fit` computes with it.
        values = fit(preset, settled, self.preset, self.dataset)
        origin = replace(self, created_with=values)
        return Config(out=values["out"], origin=origin, **_sections(values))


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that defines a run. The defaults are MoCo v2."""

    out: str = ""
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    moco: MocoConfig = field(default_factory=MocoConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    log: LogConfig = field(default_factory=LogConfig)
    # `origin` is not a dataclass field, so that it is neither stored nor compared.
    # `dataclasses.replace` still passes it on.
    if TYPE_CHECKING:
        origin: Origin = Origin()
    else:
        origin: InitVar[Origin] = Origin()

    def __post_init__(self, origin: Origin) -> None:  # type: ignore[override]
        object.__setattr__(self, "origin", origin)
        batch, moco = self.train.batch_size, self.moco
        if batch % moco.bn_group_size:
            raise UsageError(
                f"train.batch_size ({batch}) is not a multiple of moco.bn_group_size "
                f"({moco.bn_group_size}). Change one of them."
            )
        if (self.train.micro_batch_size or 0) % moco.bn_group_size:
            raise UsageError(
                f"train.micro_batch_size ({self.train.micro_batch_size}) is not a multiple of "
                f"moco.bn_group_size ({moco.bn_group_size}), so it would change BatchNorm's "
                "statistics. Change one of them."
            )
        if moco.method.negatives == "queue" and moco.queue_size < moco.views * batch:
            raise UsageError(
                f"moco.queue_size ({moco.queue_size}) is smaller than the {moco.views * batch} "
                "keys of one step. Raise it, or lower train.batch_size."
            )
        for key in ("mean", "std"):
            values = getattr(self.augment, key)
            if not (isinstance(values, tuple) and len(values) in (1, self.data.channels)):
                raise UsageError(
                    f"augment.{key} is {values}. Give a list of one number, or of one for each of "
                    f"the {self.data.channels} data.channels."
                )
        moco.method(self).check()
        if self.data.image_size % (cut := moco.method.patches_a_side):
            raise UsageError(
                f"{moco.mechanism} cuts each side of a view into {cut}. Use a data.image_size that "
                f"is a multiple of {cut}."
            )
        if self.data.group_column and not (moco.pairs_views or moco.method.teacher):
            raise UsageError(f"data.group_column needs two views, and {moco.mechanism} has others.")
        if bool(self.monitor.train) != bool(self.monitor.val):
            raise UsageError("The kNN monitor needs both monitor.train and monitor.val.")

    @property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and the standard deviation with which views are normalised, one per channel."""
        mean, std, channels = self.augment.mean, self.augment.std, self.data.channels
        return mean * (channels // len(mean)), std * (channels // len(std))

    @property
    def view_sizes(self) -> list[int]:
        """The resolutions that views take under `train.growth`, smallest first.

        A very short run may skip some of them.
        """
        return list(shares_of_compute(self.train.growth, self.data.image_size))

    @property
    def view_size(self) -> int:
        """The run's final view resolution, in pixels per side.

        A training step is built for this resolution. `at_size` gives the config for an earlier one.
        """
        return self.view_sizes[-1]

    @property
    def backbone_sizes(self) -> list[int]:
        """Every input size that the backbone sees, including small crops and patches."""
        sides = [side for size in self.view_sizes for side in self.crop_sizes(size)]
        return sorted(
            {side // cut for side in sides for cut in (1, self.moco.method.patches_a_side)}
        )

    def crop_sizes(self, view_size: int) -> list[int]:
        """Return the pixels per side of each of the method's crops, at one of `view_sizes`."""
        _, *others = self.moco.method.views.values()
        return [view_size, *(max(8, 2 * round(crops.size * view_size / 2)) for crops in others)]

    def at_size(self, size: int) -> "Config":
        """Return the config for building the training step at `size`, one of the `view_sizes`."""
        if size == self.view_size:
            return self
        return self.override({"train.growth": [(size / self.data.image_size, 1.0)]})

    def size_schedule(self, steps_per_epoch: int) -> SizeSchedule:
        total_steps = self.train.total_steps(steps_per_epoch)
        growth_steps = round(steps_per_epoch * (self.train.growth_epochs or self.train.epochs))
        return SizeSchedule(self.train.growth, self.data.image_size, total_steps, growth_steps)

    def images_in_a_group(self, ranks: int) -> int:
        """Return how many images of one BatchNorm group lie on a single rank."""
        return min(self.moco.bn_group_size, self.train.batch_size // ranks)

    def groups_span(self, ranks: int) -> bool:
        """Return whether a BatchNorm group spans several ranks, which must then synchronise it."""
        return self.images_in_a_group(ranks) < self.moco.bn_group_size

    def images_at_a_time(self, ranks: int) -> int:
        """Return the number of images in each of a rank's micro-batches.

        It is the largest number, up to `train.micro_batch_size`, that divides the rank's share of
        the batch evenly and holds only whole BatchNorm groups.
        """
        share, group = self.train.batch_size // ranks, self.images_in_a_group(ranks)
        limit = min(share, self.train.micro_batch_size or share)
        return max(size for size in range(group, limit + 1, group) if share % size == 0)

    @classmethod
    def preset(cls, name: str) -> "Config":
        if name not in PRESETS:
            raise UsageError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
        return Origin(preset=name).config()

    @classmethod
    def of_stored_run(cls, values: Mapping[str, Any]) -> "Config":
        """Return the config of a stored run, from the values that it saved.

        A key that did not exist in the release that stored the run gets the value that reproduces
        that release's behaviour.
        """
        values = BEFORE_THE_KEY | flatten(values)
        # In runs of earlier releases, `data.color` may be `dali`, which selected that backend.
        if values.get("data.color") == "dali":
            values |= {"data.color": "auto", "data.backend": "dali"}
        return cls().override(values)

    def override(self, values: Mapping[str, Any]) -> "Config":
        """Return a copy with other values, given as `{"train.epochs": 5}` or nested as in YAML.

        These keys then count as set by the user (see `named`). They are never adjusted, while the
        preset's other keys are adjusted to suit them.
        """
        return replace(self.origin, named=self.named | _checked(values)).config()

    def derive(self, values: Values) -> "Config":
        """Return a copy with values found at start-up, such as the loaded weights' architecture.

        Like the keys that the user set, these are never adjusted afterwards. But they do not count
        as set by the user, so they are not added to `named`.
        """
        named = {key: values.get(key, value) for key, value in self.named.items()}
        return replace(self.origin, named=named, derived={**self.origin.derived, **values}).config()

    def fitted(self, images: int, is_remote_shards: bool = False) -> "Config":
        """Return a copy that is adjusted for a new run on a dataset of this many `images`.

        Keys such as the batch size and the queue size may change, unless the user has set them.
        """
        dataset = Dataset(images, is_remote_shards)
        return replace(self.origin, named=self.named, dataset=dataset).config()

    def with_preset(self, name: str) -> "Config":
        """Return a copy that is based on the preset `name`, with the keys that the user set."""
        return replace(self.origin, named=self.named, preset=name).config()

    def stored(self) -> dict[str, Any]:
        """Return the config as the nested dict that is saved in files.

        Local dataset paths are made absolute, and URLs lose their credentials.
        """
        values = asdict(self)
        for section, name in (key.split(".") for key in DATASET_KEYS):
            values[section][name] = values[section][name] and public_location(values[section][name])
        return values

    @property
    def preset_name(self) -> str:
        return self.origin.preset

    @property
    def named(self) -> Values:
        """The keys that the user set, with their values. Changes by `dataclasses.replace` count."""
        created, own = self.origin.created_with or _DEFAULTS, flatten(asdict(self)).items()
        return {k: value for k, value in own if k in self.origin.named or value != created[k]}

    @property
    def settled(self) -> Values:
        """The keys that are never adjusted automatically, with their values.

        They are those that the user set (`named`), and those found at start-up (`derive`).
        """
        return {**self.origin.derived, **self.named}

    def followed(self) -> dict[str, tuple[Any, Any]]:
        """Return `{key: (the preset's value, this config's value)}` for each adjusted key.

        Those are the keys that were changed automatically to suit the dataset or another key.
        """
        preset, settled = _DEFAULTS | _read_preset(self.preset_name or "v2"), self.settled
        own = flatten(asdict(self)).items()
        return {k: (preset[k], now) for k, now in own if k not in settled and now != preset[k]}


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    """The config sections that are needed to pass images through a backbone, as `eval` does."""

    data: DataConfig
    augment: AugmentConfig
    model: ModelConfig
    train: TrainConfig


AnyConfig = Config | InferenceConfig

_SECTIONS = {
    group.name: group.type
    for group in fields(Config)
    if isinstance(group.type, type) and issubclass(group.type, Section)
}
OPTIONS: dict[str, Field[Any]] = {
    f"{name}.{spec.name}": spec for name, section in _SECTIONS.items() for spec in fields(section)
}
_DEFAULTS: Values = {"out": ""} | {key: spec.default for key, spec in OPTIONS.items()}


def _sections(values: Values) -> dict[str, Any]:
    return {
        name: section(**{spec.name: values[f"{name}.{spec.name}"] for spec in fields(section)})
        for name, section in _SECTIONS.items()
    }


@cache
def _read_preset(name: str) -> Values:
    text = resources.files("mocofast").joinpath(f"presets/{name}.yaml").read_text("utf-8")
    return _checked(yaml.safe_load(text))


def _checked(values: Mapping[str, Any]) -> Values:
    """Return the values under flat dotted keys, with paths as strings and lists as tuples.

    Raise `UsageError` for an unknown key.
    """
    flat = flatten(values)
    for key, value in flat.items():
        if key not in _DEFAULTS:
            raise UsageError(f"{key} is not a config key. `mocofast pretrain --help` lists them.")
        if isinstance(value, PurePath) or key == "out":
            flat[key] = str(value or "")
        elif isinstance(value, list | tuple):
            flat[key] = tuple(tuple(each) if isinstance(each, list) else each for each in value)
    return flat


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat
