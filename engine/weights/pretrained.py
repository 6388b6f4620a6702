"""Trained weights with the config that describes them, whatever file they came from."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config, Features
from mocofast.engine.models.backbones import make_backbone, timm_form
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.weights.classifier_file import ClassifierLayer

Module = TypeVar("Module", bound=nn.Module)
Shapes = dict[str, torch.Size]


@dataclass(frozen=True)
class Pretrained:
    config: Config
    # The tensors, named as in a checkpoint. They may be only a backbone's.
    tensors: Mapping[str, Tensor]
    epochs_done: int = 0
    account: str = ""  # A message that says what was taken from another program's file.
    classifier: ClassifierLayer | None = None  # Only a saved classifier has one.
    file: Path | None = None  # The file that the weights were read from.

    def weights(self, role: str = "query") -> dict[str, Tensor]:
        return with_prefix_removed(self.tensors, f"{role}.")

    def digest(self) -> str:
        """Return a SHA-256 hash of the query encoder's weights.

        The same weights give the same hash, whatever file or wrapper they came in.
        """
        digest = hashlib.sha256()
        for name, tensor in sorted(self.weights().items()):
            digest.update(name.encode())
            digest.update(tensor.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def backbone(self) -> nn.Module:
        """Return the query encoder's backbone with its weights: on the CPU, fp32, in eval mode."""
        return _filled(self._build(make_backbone), self.weights("query.backbone"))

    def with_classifier(self) -> nn.Module:
        """Return the backbone, followed by the saved classifier's layer if there is one."""
        if self.classifier is None:
            return self.backbone()
        return nn.Sequential(self.backbone(), self.classifier.module()).eval()

    def encoder(self, role: str = "query") -> Encoder:
        if not self.weights(f"{role}.head"):
            raise UsageError("These weights have no projection head, and this command needs one.")
        encoder = self._build(Encoder)
        if role == "key":
            encoder.predictor = nn.Sequential()
        return _filled(encoder, self.weights(role))

    def features(self, kind: Features) -> nn.Module:
        if kind == "pooled":
            return self.backbone()
        encoder = self.encoder()
        return nn.Sequential(encoder.backbone, encoder.head)

    def at_size(self, image_size: int) -> "Pretrained":
        """Return these weights adapted to images of `image_size` pixels per side.

        If a position embedding depends on the resolution, timm resamples it. Raise `UsageError` if
        timm cannot.
        """
        resized = replace(self, config=self.config.override({"data.image_size": image_size}))
        if self.config.model.resnet or image_size == self.config.data.image_size:
            return resized
        weights = self.weights("query.backbone")
        if shapes_of(weights) == shapes_of(resized._build(make_backbone).state_dict()):
            return resized
        try:
            backbone = loaded_by_timm(resized.config, weights, self.config.data.image_size)
        except UsageError as error:
            raise UsageError(
                f"These weights of {self.config.model.arch} fit only images of "
                f"{self.config.data.image_size} px, not of {image_size}. Use that size."
            ) from error
        loaded = backbone.state_dict(prefix="query.backbone.")
        fitted = {name: tensor for name, tensor in loaded.items() if not is_counter(name)}
        return replace(resized, tensors={**self.tensors, **fitted})

    def with_channels(self, channels: int) -> "Pretrained":
        """Return these weights adapted from RGB to images with another number of channels.

        For greyscale, the first layer's three colour filters are summed. For more channels they are
        repeated, and scaled so that the layer's response keeps its size.
        """
        theirs = self.config.data.channels
        if channels == theirs:
            return self
        if theirs != 3:
            raise UsageError(
                f"These weights are for {theirs} channels, not for {channels}. Only RGB weights "
                f"adapt to others. Use --data.channels {theirs}."
            )
        keys = {"data.channels": channels, "data.value_range": None}
        config = self.config.override(keys | {"augment.mean": (0.5,), "augment.std": (0.25,)})
        wanted = build_unfilled(partial(make_backbone, config), config).state_dict()
        tensors = dict(self.tensors)
        for name, tensor in self.weights("query.backbone").items():
            if tensor.ndim == 4 and tensor.shape[1] == 3 and wanted[name].shape[1] == channels:
                repeated = tensor.float()[:, torch.arange(channels) % 3] * 3 / channels
                adapted = tensor.float().sum(1, keepdim=True) if channels == 1 else repeated
                tensors[f"query.backbone.{name}"] = adapted
        return replace(self, config=config, tensors=tensors)

    def with_note_on_normalisation(self) -> "Pretrained":
        """Return these weights with a note in `account` if they state no input normalisation.

        The note tells the user which default is assumed.
        """
        if "augment.mean" in self.config.named:
            return self
        is_rgb = self.config.data.channels == 3
        default = (
            "ImageNet's is the default" if is_rgb else "By default, it is measured on your images"
        )
        return replace(self, account=f"{self.account} It states no normalisation. {default}.")

    def _build(self, make: Callable[[Config], Module]) -> Module:
        return build_unfilled(partial(make, self.config), self.config)


def build_unfilled(make: Callable[[], Module], config: Config) -> Module:
    """Call `make` to build a module to load weights into, leaving torch's random state unchanged.

    Our ResNets are built with uninitialised tensors.
    """
    if config.model.resnet:
        with torch.device("meta"):
            return make().to_empty(device="cpu")
    # Other models are really initialised, since timm's compute buffers that are not stored.
    with torch.random.fork_rng(devices=[]):
        return make()


def loaded_by_timm(config: Config, weights: Mapping[str, Tensor], stored_size: int) -> nn.Module:
    """Build the config's backbone with timm, and let timm load `weights` with its own conversions.

    `stored_size` is the resolution that the weights were saved for. Neither the model nor the
    weights have a classifier, so timm's load is strict.
    """
    import timm

    name, arguments = timm_form(config)
    stored = {
        "state_dict": dict(weights),
        "input_size": (config.data.channels, stored_size, stored_size),
        "num_classes": 0,
        "custom_load": False,
    }
    try:
        with torch.random.fork_rng(devices=[]):
            model: nn.Module = timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay=stored, num_classes=0, **arguments
            )
    except (RuntimeError, AssertionError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(" ".join(str(error).split())[:300]) from error
    return model


def _filled(module: Module, weights: Mapping[str, Tensor]) -> Module:
    # Training does not count batches, so checkpoints lack BatchNorm's counters.
    counters = dict.fromkeys(filter(is_counter, module.state_dict()), torch.tensor(0))
    wanted, found = shapes_of(module.state_dict()), shapes_of(weights)
    if odd := sorted(name for name, _ in wanted.items() ^ found.items()):
        raise UsageError(f"{len(odd)} stored tensors do not fit their model, such as {odd[0]}.")
    module.load_state_dict(counters | dict(weights))
    return module.eval()


def is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items() if not is_counter(name)}


def with_prefix_removed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return only the tensors whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
