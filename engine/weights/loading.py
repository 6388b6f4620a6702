"""Loading weights from a run, the MoCo authors' checkpoints, a model's folder or a state dict."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.base.urls import looks_like_url
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, ModelConfig
from mocofast.engine.models.backbones import settings_of_name
from mocofast.engine.models.own import own_backbone, require_given
from mocofast.engine.models.timm_name import names_the_network
from mocofast.engine.models.vit import TIMM_FORMS
from mocofast.engine.weights import hub, timm_folder
from mocofast.engine.weights.authors_layout import from_authors_layout
from mocofast.engine.weights.authors_v3_layout import from_authors_v3_layout
from mocofast.engine.weights.classifier_file import read_classifier
from mocofast.engine.weights.module_checks import require_repeatable, require_same_module
from mocofast.engine.weights.networks import Source
from mocofast.engine.weights.pretrained import Pretrained, with_prefix_removed
from mocofast.engine.weights.state_dicts import from_state_dict
from mocofast.engine.weights.transformers_folder import (
    from_transformers_folder,
    is_transformers_folder,
)
from mocofast.engine.weights.weight_files import named_tensors, read_weights, stated_settings

log = logging.getLogger(__name__)


def load_backbone(
    checkpoint: str | Path, arch: str | None = None, backbone: nn.Module | None = None
) -> nn.Module:
    """Load a checkpoint's backbone, in eval mode. It maps normalised images to pooled features.

    `arch` is a value of `model.arch`. It is needed only for a plain state dict that is not one of
    our ResNets, and for an `import:` backbone. If you pass your own module as `backbone`, the
    weights are loaded into it, and it is returned.
    """
    with own_backbone(arch, backbone) as arch:
        loaded = load_at_size(checkpoint, arch, None).backbone()
    if backbone is None:
        return loaded
    getattr(backbone, "_orig_mod", backbone).load_state_dict(loaded.state_dict())
    return backbone.eval()


def load_at_size(location: str | Path, arch: str | None, image_size: int | None) -> Pretrained:
    """Load weights, adapt them to `image_size`, and check that their features are repeatable.

    If `image_size` is None, they keep the resolution that they were trained at.
    """
    pretrained = load_pretrained(location, arch, image_size)
    if pretrained.account:
        log.info(pretrained.account)
    pretrained = pretrained.at_size(image_size) if image_size else pretrained
    require_repeatable(pretrained)
    return pretrained


def load_pretrained(
    location: str | Path, arch: str | None = None, image_size: int | None = None
) -> Pretrained:
    """Load weights from a run, a file, a model's folder or the hub, at their stored resolution.

    `arch` and `image_size` say which model the weights belong to, in case the file does not.
    """
    arch = None if arch == "auto" else arch
    # Building a `ModelConfig` also refuses an invalid name.
    is_own = ModelConfig(arch=arch or "auto").is_own
    source, content = _locate(location)
    if content is None and is_transformers_folder(source.file.parent):
        pretrained = from_transformers_folder(source)
    elif content is None:
        pretrained = timm_folder.from_timm_folder(source, arch)
    elif "format_version" in content and "tensors" in content:
        pretrained = _from_our_checkpoint(content, source)
    elif saved := read_classifier(content, source.file):
        backbone = _from_other_file(content, source, arch or saved[0], image_size)
        pretrained = replace(backbone, classifier=saved[1], account="")
    else:
        pretrained = _from_other_file(content, source, arch, image_size)
    if is_own:
        unset = {
            "model.stem": "imagenet",
            "model.zero_init_residual": None,
            "model.drop_path": None,
        }
        pretrained = replace(
            pretrained, config=pretrained.config.override({"model.arch": arch} | unset)
        )
    elif pretrained.config.model.is_own:
        require_given(pretrained.config.model.arch)
    elif arch and not names_the_network(arch, theirs := pretrained.config.model.arch):
        raise UsageError(
            f"{location} is a {theirs}, not a {arch}. Leave out --arch, or in pretraining "
            "use --model.arch auto."
        )
    if content and pretrained.config.model.is_own:
        require_same_module(pretrained.config.model.arch, content, source.file)
    return replace(pretrained, file=source.file)


def split_key(location: str | Path) -> tuple[Path, str]:
    """Split `FILE:KEY` into the path and the key, which is "" if there is none.

    A path that exists is taken whole, whatever colons it has.
    """
    whole = Path(location).expanduser()
    file, _, key = str(whole).rpartition(":")
    has_key = file and "/" not in key and not whole.exists() and Path(file).exists()
    return (Path(file), key) if has_key else (whole, "")


def _locate(location: str | Path) -> tuple[Source, dict[str, Any] | None]:
    """Find the file of weights that `location` means, and return it with its loaded content.

    A model on the hub is downloaded. The content is None for the weights in a timm or transformers
    folder, which have their own loaders.
    """
    if str(location).startswith(hub.HUB_PREFIXES):
        return Source(hub.weights_file(hub.download(str(location)))), None
    path, key = split_key(location)
    if looks_like_url(location) and not path.exists():
        raise UsageError(f"{location} is a URL. Download it and name the file, or use hf-hub:NAME.")
    if not path.is_dir():
        is_described = path.name in hub.WEIGHTS_OR_INDEXES and is_transformers_folder(path.parent)
        is_described |= timm_folder.is_described(path)
        return Source(path, key), None if is_described else read_weights(path)
    if newest := read_newest(RunFolder(path).checkpoints) or read_newest(path):
        return Source(newest.path, key), newest.content
    if (path / hub.DESCRIPTION).exists():
        return Source(hub.weights_file(path), key), None
    raise UsageError(f"{path} has no checkpoint. Give a run folder, a model's folder or a file.")


def _from_our_checkpoint(content: dict[str, Any], source: Source) -> Pretrained:
    config = Config.of_stored_run(content["config"])
    steps_per_epoch = content["dataset"]["samples"] // config.train.batch_size
    whole = Pretrained(config, content["tensors"], content["step"] // steps_per_epoch)
    if 0 < content["step"] < (total := config.train.total_steps(steps_per_epoch)):
        log.info(f"{source.file} is from step {content['step']:,} of a run of {total:,} steps.")
    if source.key in ("", "query"):
        return whole
    if source.key != "key" or not whole.weights("key"):
        has = "`query` and `key`" if whole.weights("key") else "`query`"
        raise UsageError(f"{source.file} has no encoder `{source.key}`, only {has}.")
    tensors = {f"query.backbone.{name}": t for name, t in whole.weights("key.backbone").items()}
    return replace(whole, tensors=tensors, account=f"Took the key backbone of {source.file}.")


def _from_other_file(
    content: dict[str, Any], source: Source, arch: str | None, image_size: int | None
) -> Pretrained:
    if not (state := named_tensors(content)):
        raise UsageError(f"{source.file} holds no tensors. Give a run, or a file of weights.")
    state, stated = source.select(state), stated_settings(content)
    known = Config().override(settings_of_name(arch or "auto") | stated)
    # Forks of the MoCo authors' code train timm's models too, and only `arch` can tell which.
    is_forks = (str(arch).startswith("timm/") and not known.model.resnet) or known.model.is_own
    is_forks &= str(content.get("arch")) not in TIMM_FORMS
    epochs = content["epoch"] if isinstance(content.get("epoch"), int) else 0
    for query, key, read in (
        ("encoder_q.", "encoder_k.", from_authors_layout),
        ("base_encoder.", "momentum_encoder.", from_authors_v3_layout),
    ):
        if not (pair := _pair_of_encoders(state, query, key)):
            continue
        if is_forks:
            return from_state_dict(with_prefix_removed(pair, query), source, known, image_size)
        theirs = read(pair, epochs, source)
        imagenets = {"augment.mean": known.augment.mean, "augment.std": known.augment.std}
        usual = imagenets if theirs.config.data.channels == 3 else {}
        return replace(theirs, config=theirs.config.override(usual | stated))
    return from_state_dict(state, source, known, image_size).with_note_on_normalisation()


def _pair_of_encoders(state: Mapping[str, Tensor], query: str, key: str) -> dict[str, Tensor]:
    """Return the tensors of a MoCo model in `state`, without any wrapper's prefix, like `module.`.

    `query` and `key` are the prefixes of its two encoders. The result is empty if there is no query
    encoder, or if `state` also holds another network's convolutions.
    """
    first = next((name for name in state if f".{query}" in f".{name}"), None)
    if first is None:
        return {}
    prefix = first[: f".{first}".index(f".{query}")]
    convolutions = (name for name, tensor in state.items() if tensor.ndim == 4)
    is_alone = all(name.startswith((prefix + query, prefix + key)) for name in convolutions)
    return with_prefix_removed(state, prefix) if is_alone else {}
