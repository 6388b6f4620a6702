"""The config of a run. Importing it needs no torch, so that `--help` is instant."""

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
# What runs did before these keys existed, where that is not the default of today.
BEFORE_THE_KEY = {"data.tiff_channels": "first"}
TrackerName = Literal["tensorboard", "wandb", "mlflow"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    section = "model"

    arch: str = option(
        "resnet50",
        f"the backbone: {', '.join(_ARCHS[:-1])}, or for any of timm's timm/NAME or "
        "timm/NAME(KEY=VALUE, ...), or import:MODULE:FUNCTION for your own. `auto` takes it, "
        "and the normalisation, from model.init",
    )
    stem: Literal["imagenet", "cifar"] = option(
        "imagenet",
        "the first layers. `cifar` is a 3 x 3 convolution with no max-pool, of stride 1, or 2 in "
        "resnet8",
    )
    head: Literal["linear", "mlp", "none"] = option(
        "mlp",
        "the projection head. v3 has its own, and a predictor. With `none`, v3's loss takes the "
        "standardised features themselves, whatever moco.dim is",
    )
    head_width: int | None = option(
        None, "of the heads' hidden layers; by default, the features' width", low=1, high=2**15
    )
    drop_path: float | None = option(
        None, "the rate of stochastic depth, for timm's models and the ViTs", low=0, high=0.9
    )
    zero_init_residual: bool | None = option(
        None, "a ResNet's blocks start as the identity; by default, in v3 and under timm's names"
    )
    freeze_bn: bool = option(False, "the backbone's BatchNorm keeps its stored statistics")
    init: str = option(
        "", "start a new run from these weights: a run, FILE, FILE:KEY or hf-hub:NAME", recipe=False
    )
    teacher: str = option(
        "",
        "the frozen network that the backbone learns to imitate: weights in any form that "
        "model.init takes, or import:MODULE:FUNCTION. With no --preset, it selects `distill`",
        recipe=False,
    )
    teacher_arch: str = option(
        "", "the teacher's model.arch, if its file is a plain state dict", recipe=False
    )
    teacher_size: int | None = option(
        None,
        "the resolution at which the teacher sees an image; by default its own, at most 224",
        low=8,
        high=2048,
    )
    teacher_cache: str = option(
        "",
        "the folder that keeps the teacher's features for later runs; by default, one in "
        "~/.cache/mocofast",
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
        """The user's: an `import:`, or a module from Python, whose name is `python:CLASS`."""
        return self.arch.startswith(("import:", "python:"))

    @property
    def is_transformers(self) -> bool:
        return self.arch.startswith("transformers/")

    @property
    def is_timms(self) -> bool:
        """Or one of ours, which go by timm's names."""
        return not (self.is_own or self.is_transformers)

    @property
    def untagged_arch(self) -> str:
        """Without the name of a set of weights, such as `.a1_in1k`."""
        return self.arch.partition(".")[0]

    @property
    def resnet(self) -> str | None:
        """Which of our ResNets the backbone is, under either name."""
        name = self.untagged_arch.removeprefix("timm/")
        is_plain = not self.drop_path and "(" not in self.arch
        return name if name in RESNETS and is_plain else None

    @property
    def is_fused(self) -> bool:
        """Whether pretraining takes our ResNet's fused pass."""
        return self.resnet is not None and not self.freeze_bn

    @property
    def is_vit(self) -> bool:
        return self.arch.removeprefix("timm/").startswith("vit_")

    @property
    def has_bottlenecks(self) -> bool:
        return self.resnet not in (None, "resnet8", "resnet18", "resnet34")

    @property
    def width(self) -> float:
        """How many times wider than usual every layer is."""
        return {"resnet8": 0.5, "resnet50x2": 2, "resnet50x4": 4}.get(self.resnet or "", 1)


@dataclass(frozen=True, kw_only=True)
class MocoConfig(Section):
    section = "moco"

    mechanism: str = option(
        "moco", f"the method: {', '.join(BUILT_IN)}, or import:MODULE:CLASS for your own"
    )
    queue_size: int = option(65536, "K, the number of negatives", low=1, high=2**24)
    momentum: float = option(0.999, "m, the key encoder's momentum", low=0, high=1)
    momentum_schedule: Literal["constant", "cosine"] = option(
        "constant", "`cosine` raises m to 1 over the run"
    )
    temperature: float = option(0.2, "T, the softmax temperature", low=0.001)
    dim: int = option(
        128,
        f"C, the length of a query or key. With a queue or a bank, at most {_LONGEST_STORED_KEY}. "
        "With a teacher, it is the length of the teacher's features",
        low=1,
        high=8192,
    )
    patch_dim: int | None = option(
        None, "the length of the teacher's patch features. A new dense run finds it", low=1
    )
    symmetric: bool = option(False, "also swap the two views' roles, and sum both losses")
    bn_group_size: int = option(
        32, "samples per BatchNorm group. The whole batch may span the ranks", low=2
    )
    shuffle_bn: bool = option(True, "permute the keys over the BatchNorm groups")
    bank_momentum: float = option(0.5, "share of a memory-bank row that is kept", low=0, high=1)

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
        """How many of an image's full-size views serve as queries."""
        return self.method.paired_views(self.symmetric)

    @property
    def pairs_views(self) -> bool:
        """Whether an image has exactly two views, so that one can show a related image."""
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
    scale_lr: bool = option(False, "multiply `lr` by train.batch_size / base_batch_size")
    base_batch_size: int = option(256, "the batch that `lr` was chosen for", low=1)
    warmup_epochs: float = option(0, "epochs of linear warm-up", low=0)
    schedule: Literal["cosine", "steps", "cosine_by_step", "fast_moco"] = option(
        "cosine",
        "how the rate falls. `steps` divides it by 10 at 60% and at 80% of the epochs. "
        "That and `cosine` change once an epoch. `cosine_by_step` is v3's, and `fast_moco` is "
        "like it, but warms up from a quarter of the rate",
    )
    backbone_lr_scale: float = option(1.0, "the backbone's rate, as a share of `lr`", low=0)
    vector_lr_scale: float = option(
        5.0, "Muon's rate for what is no matrix, as a multiple of `lr`", low=0
    )
    constant_predictor_lr: bool = option(False, "the predictor keeps the peak rate throughout")
    max_grad_norm: float | None = option(None, "clip the whole gradient to this norm", low=1e-6)
    head_only_epochs: float = option(0, "epochs before the backbone starts to train", low=0)
    momentum: float = option(0.9, "the momentum, or AdamW's first beta", low=0.001, high=1)
    weight_decay: float = option(1e-4, "the weight decay. LARS and Muon exempt the vectors", low=0)
    impl: Literal["auto", "fused", "torch", "apex"] = option(
        "auto", "whose code computes the update", recipe=False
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

    batch_size: int = option(256, "the global batch, over all ranks", low=2)
    micro_batch_size: int | None = option(
        None, "images on a device at a time, to save memory", low=2, recipe=False
    )
    epochs: int | float = option(200, "passes over the data, which may be a fraction", low=1e-9)
    minutes: float | None = option(
        None,
        "a budget of time, in place of train.epochs. The first start times a few steps, and sets "
        "the length so that the whole job, with any teacher's pass, takes about this long",
        low=0.01,
        high=10**6,
    )
    growth: Growth = option(
        (),
        "pairs `[side, until]`: views have that share of data.image_size until that share of the "
        "run's compute is spent. Then they have the whole",
    )
    growth_epochs: int | float | None = option(
        None,
        "the epochs over which train.growth is laid out; by default, all. --extend sets it, so "
        "that the views keep their size",
        low=1e-9,
    )
    seed: int = option(
        0, "the seed of weights, order, augmentation and shuffle", low=0, high=2**31 - 1
    )
    precision: Precision = option(
        "auto", "the number format of activations and of matrix products", recipe=False
    )
    kernels: Literal["auto", "triton", "torch"] = option(
        "auto", "which kernels run. `triton` on a CPU uses Triton's interpreter", recipe=False
    )
    fold: Literal["auto", "always", "never"] = option(
        "auto", "fold BatchNorm into a bottleneck's 1 x 1 convolutions", recipe=False
    )
    cuda_graph: bool | None = option(
        None, "replay the step as a CUDA graph; by default, wherever possible", recipe=False
    )
    log_every: int = option(50, "steps between rows of metrics", low=1, recipe=False)
    checkpoint_every: int = option(1000, "steps between checkpoints", low=1, recipe=False)
    keep_checkpoints: int = option(
        3, "how many of the newest checkpoints are kept", low=1, recipe=False
    )
    milestone_every: int | None = option(
        None, "also keep a checkpoint every so many epochs", low=1, recipe=False
    )
    stop_at_step: int | None = option(
        None, "save and exit after this step; the schedule does not change", low=0, recipe=False
    )
    max_bad_steps: int = option(
        10, "stop after this many non-finite or collapsed steps in a row", low=1, recipe=False
    )
    timeout_s: int = option(
        1800, "end the job if a rank is silent for this long", low=1, high=10**6, recipe=False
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
        "", "labelled images in which the kNN monitor finds its neighbours", recipe=False
    )
    val: str = option("", "labelled images that the kNN monitor classifies", recipe=False)
    every: int = option(1, "epochs between kNN measurements", low=1, recipe=False)
    features: Features = option(
        "pooled", "what the monitor compares: the backbone's output, or the head's", recipe=False
    )


@dataclass(frozen=True, kw_only=True)
class LogConfig(Section):
    section = "log"

    to: tuple[TrackerName, ...] = option(
        ("tensorboard",), "the trackers that also get each row of metrics", recipe=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.to, tuple) and all(n in get_args(TrackerName) for n in self.to)):
            names = ", ".join(get_args(TrackerName))
            raise UsageError(f"log.to is {self.to!r}. Give a list, of any of: {names}.")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a config is made from."""

    preset: str = ""  # Empty if none was asked for.
    has_file: bool = False
    named: Mapping[str, Any] = field(default_factory=dict)
    derived: Mapping[str, Any] = field(default_factory=dict)  # See `Config.derive`.
    dataset: Dataset | None = None  # Once it is known.
    created_with: Mapping[str, Any] = field(default_factory=dict)  # Empty means the defaults.

    def preset_values(self) -> Values:
        """Of all keys, less what does not apply to the backbone."""
        values = _DEFAULTS | _read_preset(self.preset or "v2")
        given = {**values, **self.derived, **self.named}
        backbone = ModelConfig(arch=given["model.arch"], drop_path=given["model.drop_path"])
        if not backbone.resnet and backbone.arch != "auto":
            values |= {key: _DEFAULTS[key] for key in ONLY_FOR_RESNETS}
        return values

    def config(self) -> "Config":
        preset, settled = self.preset_values(), {**self.derived, **self.named}
        _sections(preset | settled)  # A value is checked before a rule computes with it.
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
    # It is no field, so that it is neither stored nor compared. `replace` still passes it on.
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
        """The mean and the standard deviation of each channel."""
        mean, std, channels = self.augment.mean, self.augment.std, self.data.channels
        return mean * (channels // len(mean)), std * (channels // len(std))

    @property
    def view_sizes(self) -> list[int]:
        """Those of a run that is long enough for all, smallest first."""
        return list(shares_of_compute(self.train.growth, self.data.image_size))

    @property
    def view_size(self) -> int:
        """The last one. A step is built for it, so the others' come from `at_size`."""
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
        """For the step of one of the `view_sizes`."""
        if size == self.view_size:
            return self
        return self.override({"train.growth": [(size / self.data.image_size, 1.0)]})

    def size_schedule(self, steps_per_epoch: int) -> SizeSchedule:
        total_steps = self.train.total_steps(steps_per_epoch)
        growth_steps = round(steps_per_epoch * (self.train.growth_epochs or self.train.epochs))
        return SizeSchedule(self.train.growth, self.data.image_size, total_steps, growth_steps)

    def images_in_a_group(self, ranks: int) -> int:
        """On one rank."""
        return min(self.moco.bn_group_size, self.train.batch_size // ranks)

    def groups_span(self, ranks: int) -> bool:
        """Whether BatchNorm is synchronised over the ranks."""
        return self.images_in_a_group(ranks) < self.moco.bn_group_size

    def images_at_a_time(self, ranks: int) -> int:
        """The most, within `micro_batch_size`, that cut a rank's share into equal whole groups."""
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
        """Return a run's stored config. A key that its release lacked gets that release's way."""
        values = BEFORE_THE_KEY | flatten(values)
        if values.get("data.color") == "dali":  # Earlier releases had it, and it chose the backend.
            values |= {"data.color": "auto", "data.backend": "dali"}
        return cls().override(values)

    def override(self, values: Mapping[str, Any]) -> "Config":
        """A copy with other values, given as `{"train.epochs": 5}` or nested as in YAML.

        These keys are then named: they stay as they are, while the preset's own follow them.
        """
        return replace(self.origin, named=self.named | _checked(values)).config()

    def derive(self, values: Values) -> "Config":
        """Return a copy with values that the start has found, such as the weights' architecture.

        Like named keys, they follow no rule. But a key does not become `named` by this.
        """
        named = {key: values.get(key, value) for key, value in self.named.items()}
        return replace(self.origin, named=named, derived={**self.origin.derived, **values}).config()

    def fitted(self, images: int, is_remote_shards: bool = False) -> "Config":
        """With the values that a new run takes on a dataset of that size."""
        dataset = Dataset(images, is_remote_shards)
        return replace(self.origin, named=self.named, dataset=dataset).config()

    def with_preset(self, name: str) -> "Config":
        """The same named keys, on top of another preset."""
        return replace(self.origin, named=self.named, preset=name).config()

    def stored(self) -> dict[str, Any]:
        """Nested, as files hold it: a dataset's place is whole, and a URL has no secrets."""
        values = asdict(self)
        for section, name in (key.split(".") for key in DATASET_KEYS):
            values[section][name] = values[section][name] and public_location(values[section][name])
        return values

    @property
    def preset_name(self) -> str:
        return self.origin.preset

    @property
    def named(self) -> Values:
        """The keys that the user set. A change made with `dataclasses.replace` counts too."""
        created, own = self.origin.created_with or _DEFAULTS, flatten(asdict(self)).items()
        return {k: value for k, value in own if k in self.origin.named or value != created[k]}

    @property
    def settled(self) -> Values:
        """The keys that no rule changes any more: the named ones and the derived ones."""
        return {**self.origin.derived, **self.named}

    def followed(self) -> dict[str, tuple[Any, Any]]:
        """For each key that followed the dataset or another key: the preset's value, and ours."""
        preset, settled = _DEFAULTS | _read_preset(self.preset_name or "v2"), self.settled
        own = flatten(asdict(self)).items()
        return {k: (preset[k], now) for k, now in own if k not in settled and now != preset[k]}


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    """The part of a config that passes images through a backbone."""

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
    """Flat, and in the types that a config holds."""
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
