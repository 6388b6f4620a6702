"""Weights from a run folder, a checkpoint, or the authors' checkpoint."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mocofast.engine.checkpoint.authors_layout import from_authors_layout
from mocofast.engine.checkpoint.files import read_checkpoint, read_newest
from mocofast.engine.checkpoint.pretrained import Pretrained
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.errors import UsageError

log = logging.getLogger(__name__)


def load_backbone(checkpoint: str | Path) -> nn.Module:
    """The backbone, in eval mode: normalised images to pooled features."""
    return load_pretrained(checkpoint).encoder().backbone


def load_pretrained(location: str | Path) -> Pretrained:
    path = Path(location).expanduser()
    content = _read_newest_in(path) if path.is_dir() else read_checkpoint(path)
    if "format_version" not in content:
        return from_authors_layout(content, path)
    config = Config().override(content["config"])
    steps_per_epoch = content["dataset"]["samples"] // config.train.batch_size
    return Pretrained(config, content["tensors"], epochs_done=content["step"] // steps_per_epoch)


def _read_newest_in(folder: Path) -> dict[str, Any]:
    """It may be a run folder, or a run's folder of checkpoints."""
    newest = read_newest(RunFolder(folder).checkpoints) or read_newest(folder)
    if newest is None:
        raise UsageError(f"{folder} has no checkpoint. Give a run folder or a checkpoint file.")
    return newest.content


def initial_weights(config: Config) -> dict[str, Tensor]:
    """`model.init`'s query encoder, as the start of each encoder. Another head is left out."""
    source = load_pretrained(config.model.init)
    theirs, ours, weights = source.config.model, config.model, source.weights()
    if (theirs.arch, theirs.stem) != (ours.arch, ours.stem):
        raise UsageError(
            f"{ours.init} is a {theirs.arch} with the {theirs.stem} stem. "
            f"Use --model.arch {theirs.arch} --model.stem {theirs.stem}."
        )
    if (theirs.head, source.config.moco.dim) != (ours.head, config.moco.dim):
        log.warning(f"{ours.init} has another head, so the head starts from random weights.")
        weights = {name: t for name, t in weights.items() if name.startswith("backbone.")}
    roles = ("query", "key") if config.moco.mechanism == "moco" else ("query",)
    return {f"{role}.{name}": tensor for role in roles for name, tensor in weights.items()}
