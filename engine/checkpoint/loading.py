"""Weights from wherever they are: a run, the authors' files, timm, or a plain state dict."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from mocofast.engine.checkpoint import timm_folder
from mocofast.engine.checkpoint.authors_layout import from_authors_layout
from mocofast.engine.checkpoint.authors_v3_layout import from_authors_v3_layout
from mocofast.engine.checkpoint.detectron2_layout import read_detectron2
from mocofast.engine.checkpoint.files import read_checkpoint, read_newest
from mocofast.engine.checkpoint.pretrained import Pretrained
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.checkpoint.state_dicts import from_state_dict
from mocofast.engine.config import Config
from mocofast.errors import UsageError

log = logging.getLogger(__name__)

# Where training scripts keep the weights, beside their optimizer and the like.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net")


def load_backbone(checkpoint: str | Path, arch: str | None = None) -> nn.Module:
    """The backbone, in eval mode: normalised images to pooled features.

    `arch` is a `model.arch`. It is needed only for a plain state dict that is none of our ResNets.
    """
    return load_at_size(checkpoint, arch, None).backbone()


def load_at_size(location: str | Path, arch: str | None, image_size: int | None) -> Pretrained:
    """With no `image_size`, for the images that the weights were trained on."""
    known = Config().override({"model.arch": arch}) if arch else None
    if known and image_size:
        known = known.override({"data.image_size": image_size})
    pretrained = load_pretrained(location, known)
    if pretrained.account:
        log.info(pretrained.account)
    return pretrained.at_size(image_size) if image_size else pretrained


def load_pretrained(location: str | Path, known: Config | None = None) -> Pretrained:
    """`known` describes the backbone, in case the file does not."""
    is_on_hub = str(location).startswith(timm_folder.HUB_PREFIXES)
    path = timm_folder.download(str(location)) if is_on_hub else Path(location).expanduser()
    if not path.is_dir():
        return _from_content(_read_file(path), path, known)
    if newest := read_newest(RunFolder(path).checkpoints) or read_newest(path):
        return _from_content(newest.content, newest.path, known)
    if (path / timm_folder.DESCRIPTION).exists():
        config = timm_folder.read_description(path)
        return from_state_dict(
            _tensors(_read_file(timm_folder.weights_file(path))), location, config
        )
    raise UsageError(f"{path} has no checkpoint. Give a run folder, a timm folder or a file.")


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".onnx":
        raise UsageError(f"{path} is for inference only. Give the run, or another of its exports.")
    try:
        if path.suffix == ".safetensors":
            return load(path.read_bytes())
        return read_detectron2(path) if path.suffix == ".pkl" else read_checkpoint(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged or is no safetensors file ({error}).") from error


def _from_content(content: dict[str, Any], path: Path, known: Config | None) -> Pretrained:
    if "format_version" in content and "tensors" in content:
        config = Config().override(content["config"])
        steps_per_epoch = content["dataset"]["samples"] // config.train.batch_size
        return Pretrained(config, content["tensors"], content["step"] // steps_per_epoch)
    state, epochs = _tensors(content), content.get("epoch", 0)
    if any(name.startswith("encoder_q.") for name in state):
        return from_authors_layout(state, epochs, path)
    if any(name.startswith("base_encoder.") for name in state):
        return from_authors_v3_layout(state, epochs, path)
    # A ResNet says what it is, and so a wrong one gets the clearer error.
    return from_state_dict(state, path, None if known is None or known.model.resnet else known)


def _tensors(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Without the prefixes that DistributedDataParallel and `torch.compile` add."""
    inner = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    return {
        str(name).replace("_orig_mod.", "").removeprefix("module."): value
        for name, value in inner.items()
        if isinstance(value, Tensor)
    }
