"""A trained query encoder, from a run folder, a checkpoint, or the authors' checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.engine.checkpoint.files import CHECKPOINTS, read_checkpoint, read_newest
from mocofast.engine.config import Config
from mocofast.engine.console import warn
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.resnet import ARCHITECTURES, Backbone
from mocofast.errors import UsageError


@dataclass(frozen=True)
class Pretrained:
    """`tensors` has a checkpoint's names. For the authors' files, `config` is inferred."""

    config: Config
    tensors: Mapping[str, Tensor]
    epochs_done: int = 0

    def weights(self, role: str = "query") -> dict[str, Tensor]:
        return with_prefix_removed(self.tensors, f"{role}.")

    def encoder(self, role: str = "query") -> Encoder:
        """On the CPU, in fp32 and in eval mode."""
        with torch.device("meta"):
            encoder = Encoder(self.config.model, self.config.moco.dim)
        encoder.to_empty(device="cpu")
        counters = {n: torch.tensor(0) for n in encoder.state_dict() if n.endswith("_tracked")}
        encoder.load_state_dict(counters | self.weights(role))
        return encoder.eval()


def with_prefix_removed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def load_pretrained(location: str | Path) -> Pretrained:
    path = Path(location).expanduser()
    if path.is_dir():
        newest = read_newest(path / CHECKPOINTS, warn) or read_newest(path, warn)
        if newest is None:
            raise UsageError(f"{path} has no checkpoint. Give a run folder or a checkpoint file.")
        content = newest[1]
    else:
        content = read_checkpoint(path)
    if "format_version" not in content:
        return _from_authors(content, path)
    config = Config().override(content["config"])
    steps_per_epoch = content["dataset"]["samples"] // config.train.batch_size
    return Pretrained(config, content["tensors"], content["step"] // steps_per_epoch)


def load_backbone(checkpoint: str | Path) -> nn.Module:
    """The backbone, in eval mode: normalised images to pooled features."""
    return load_pretrained(checkpoint).encoder().backbone


def initial_weights(config: Config) -> dict[str, Tensor]:
    """`model.init`'s query encoder, as the start of both encoders. Another head is left out."""
    source = load_pretrained(config.model.init)
    theirs, ours, weights = source.config.model, config.model, source.weights()
    if (theirs.arch, theirs.stem) != (ours.arch, ours.stem):
        raise UsageError(
            f"{ours.init} is a {theirs.arch} with the {theirs.stem} stem. "
            f"Use --model.arch {theirs.arch} --model.stem {theirs.stem}."
        )
    if (theirs.head, source.config.moco.dim) != (ours.head, config.moco.dim):
        warn(f"{ours.init} has another head, so the head starts from random weights.")
        weights = {name: t for name, t in weights.items() if name.startswith("backbone.")}
    roles = ("query", "key") if config.moco.mechanism == "moco" else ("query",)
    return {f"{role}.{name}": tensor for role in roles for name, tensor in weights.items()}


def _from_authors(content: dict[str, Any], path: Path) -> Pretrained:
    state = {n.removeprefix("module."): t for n, t in content.get("state_dict", {}).items()}
    tensors = {}
    for role, prefix in (("query", "encoder_q."), ("key", "encoder_k.")):
        for name, tensor in with_prefix_removed(state, prefix).items():
            if name.startswith("fc."):
                layer = name.removeprefix("fc.")
                tensors[f"{role}.head.{layer if '.' in layer else f'0.{layer}'}"] = tensor
            elif not name.endswith("num_batches_tracked"):
                tensors[f"{role}.backbone.{name}"] = tensor
    if "queue" in state:
        tensors |= {"queue": state["queue"].T, "queue_oldest": state["queue_ptr"].squeeze()}

    arch = _recognise(with_prefix_removed(tensors, "query.backbone."))
    if arch is None or "query.head.0.bias" not in tensors:
        raise UsageError(
            f"{path} is neither a mocofast checkpoint nor a ResNet from facebookresearch/moco."
        )
    is_v2 = "query.head.2.bias" in tensors
    dim = len(tensors[f"query.head.{2 if is_v2 else 0}.bias"])
    config = Config.preset("v2" if is_v2 else "v1").override({"model.arch": arch, "moco.dim": dim})
    return Pretrained(config, tensors, content.get("epoch", 0))


def _recognise(weights: Mapping[str, Tensor]) -> str | None:
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    for arch in ARCHITECTURES:
        with torch.device("meta"):
            expected = Backbone(arch).state_dict()
        if shapes == {name: t.shape for name, t in expected.items() if t.ndim}:
            return arch
    return None
