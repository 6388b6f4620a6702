"""Loading the teacher that `model.teacher` names onto the CPU, and finding its input settings."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.base import own_code
from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.models.feature_maps import map_widths
from mocofast.engine.models.fixed_input import fixed_output, outputs_agree
from mocofast.engine.models.own import own_backbone
from mocofast.engine.weights.loading import load_pretrained
from mocofast.engine.weights.pretrained import Pretrained

# The mean and the standard deviation of each channel.
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

_LARGEST_DEFAULT_SIZE = 224

# The teacher that was loaded last. It is kept because a run builds many training steps, for trials
# and for each resolution, and all of them need it.
_latest: dict[tuple[Any, ...], "Teacher"] = {}


@dataclass(frozen=True)
class Teacher:
    network: nn.Module  # It maps normalised images to pooled features.
    # The input that the teacher expects: `data.image_size`, `data.channels` and `data.value_range`.
    inputs: Config
    own_normalisation: Normalisation | None  # If None, the teacher uses the student's.
    digest: str  # A hash of the teacher's architecture and weights.
    output: Tensor  # The features for a fixed input, which also reveal a change to the code.

    @property
    def size(self) -> int:
        return self.inputs.data.image_size

    def normalisation(self, config: Config) -> Normalisation:
        return self.own_normalisation or config.normalisation


def teacher_of(config: Config) -> Teacher:
    """Return the config's teacher. It is loaded once, and reused until `forget_teacher`."""
    model = config.model
    names = model.teacher, model.teacher_arch, config.data.channels
    if (*names, model.teacher_size) not in _latest:
        forget_teacher()
        teacher = _load(config)
        _latest[*names, model.teacher_size] = _latest[*names, teacher.size] = teacher
    return _latest[*names, model.teacher_size]


def forget_teacher() -> None:
    """Drop the loaded teacher, to free its memory and so that a changed file is read again."""
    _latest.clear()


def builder_of(module: nn.Module) -> Callable[[], nn.Module]:
    """Wrap a teacher module in a function that returns it, to be registered with `trusting`.

    The function is named `teacher.CLASS`, so that its name differs from that of a user's transform
    of the same class.
    """

    def build() -> nn.Module:
        return module

    build.__name__ = f"teacher.{type(module).__name__}"
    return build


def with_sizes_of_teacher(config: Config) -> Config:
    """Return the config with the values that the teacher decides, such as its feature length.

    A stored run can then be opened without its teacher. Raise `UsageError` if one of those keys is
    already set to another value.
    """
    teacher, name = teacher_of(config), config.model.teacher
    values: dict[str, Any] = {"moco.dim": len(teacher.output), "model.teacher_size": teacher.size}
    if config.moco.method.dense:
        channels = teacher.inputs.data.channels
        values["moco.patch_dim"] = map_widths(teacher.network, name, channels, teacher.size)[-1]
    if config.data.channels != 3 and teacher.inputs.data.value_range:
        values["data.value_range"] = teacher.inputs.data.value_range
    for key, value in values.items():
        if config.settled.get(key) not in (None, value):
            raise UsageError(
                f"{key} is {config.settled[key]}, and the teacher {name} needs {value}. "
                "Use the teacher's value."
            )
    return config.derive(values)


def _load(config: Config) -> Teacher:
    name = config.model.teacher
    own_normalisation = None
    if own_code.is_own(name):
        network, arch = _own_network(name), ""
        size = config.model.teacher_size or min(config.data.image_size, _LARGEST_DEFAULT_SIZE)
        inputs = Config().override({"data.image_size": size, "data.channels": config.data.channels})
    else:
        network, weights, keeps_its_channels = _stored_network(config)
        inputs, arch = weights.config, weights.config.model.arch
        own_normalisation = inputs.normalisation if keeps_its_channels else None
    output = _checked_output(network, inputs, name)
    return Teacher(network, inputs, own_normalisation, _digest(network, arch), output)


def _stored_network(config: Config) -> tuple[nn.Module, Pretrained, bool]:
    """Load a teacher from stored weights, and adapt it to the dataset's channels if necessary.

    Return the network, its weights, and whether its first layer was left unchanged.
    """
    model, channels = config.model, config.data.channels
    if own_code.is_own(model.teacher_arch):
        own_code.trusted(model.teacher_arch, "--model.teacher_arch", "teacher")
    try:
        with own_backbone(model.teacher_arch or None) as arch:
            weights = load_pretrained(model.teacher, arch, model.teacher_size)
            own_size = min(weights.config.data.image_size, _LARGEST_DEFAULT_SIZE)
            weights = weights.at_size(model.teacher_size or own_size)
            # An RGB teacher is shown a grey image as a viewer shows it, in three equal channels.
            is_fit = weights.config.data.channels in (channels, 3 * (channels == 1))
            weights = weights if is_fit else weights.with_channels(channels)
            return weights.backbone(), weights, is_fit
    except UsageError as error:
        raise UsageError(
            "model.teacher cannot be loaded:",
            *error.args,
            "A teacher's architecture is --model.teacher_arch, and its resolution is "
            "--model.teacher_size.",
        ) from error


def _own_network(name: str) -> nn.Module:
    build = own_code.trusted(name, "--model.teacher", "teacher")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network = build()
        # The network is copied, and unwrapped from any `torch.compile`.
        if isinstance(network, nn.Module):
            return deepcopy(getattr(network, "_orig_mod", network)).to("cpu").float().eval()
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"The teacher {name} fails: {type(error).__name__}: {error}") from error
    raise UsageError(f"The teacher is a {type(network).__name__}. Give an nn.Module.")


def _checked_output(network: nn.Module, inputs: Config, name: str) -> Tensor:
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = (fixed_output(network, inputs, images=1) for _ in range(2))
    except Exception as error:  # Models check their input in many ways.
        raise UsageError(
            f"The teacher {name} fails on images of {inputs.data.image_size} px: "
            f"{type(error).__name__}: {error}",
            "It must return one tensor [N, features]. --model.teacher_size sets its resolution.",
        ) from error
    if first.ndim != 2:
        raise UsageError(f"The teacher {name} gives {list(first.shape)}, not [N, features].")
    if not outputs_agree(first, second):
        raise UsageError(
            f"The teacher {name} gives other features for the same image in each pass, even in "
            "eval mode. Turn off whatever it draws at random, such as masking or dropout."
        )
    return first[0].float()


def _digest(network: nn.Module, arch: str) -> str:
    digest = hashlib.sha256(arch.encode())
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().float().contiguous().numpy())
    return digest.hexdigest()
