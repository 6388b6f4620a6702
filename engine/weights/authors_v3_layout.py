"""Converting to and from the checkpoints of the MoCo v3 authors (facebookresearch/moco-v3).

ours                     theirs, in `state_dict`
query.backbone.NAME      module.base_encoder.NAME
query.head.NAME          module.base_encoder.fc.NAME, or in a ViT module.base_encoder.head.NAME
query.predictor.NAME     module.predictor.NAME
key.*                    module.momentum_encoder.*
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.weights.networks import Source
from mocofast.engine.weights.pretrained import Pretrained, is_counter, with_prefix_removed
from mocofast.engine.weights.state_dicts import any_resnet, from_state_dict

_ENCODERS = {"query": "base_encoder.", "key": "momentum_encoder."}
_VITS_BY_WIDTH = {384: "vit_small", 768: "vit_base"}


def from_authors_v3_layout(state: Mapping[str, Tensor], epochs: int, source: Source) -> Pretrained:
    """Convert the state dict of an official MoCo v3 checkpoint into a `Pretrained`.

    The names in `state` must not have the `module.` prefix. The authors' files hold no config, so
    it is inferred from the tensors.
    """
    query = with_prefix_removed(state, _ENCODERS["query"])
    config = _vit_config(query, source) if "pos_embed" in query else _resnet_config(query, source)
    head = _their_head(config)
    backbone, tensors = from_state_dict(query, source, config), {}
    matrices = [t for name, t in query.items() if name.startswith(head) and t.ndim == 2]
    if not (matrices and "predictor.0.weight" in state):
        return backbone

    for name, tensor in state.items():
        for role, prefix in _ENCODERS.items():
            if name.startswith(prefix) and not is_counter(name):
                inner = name.removeprefix(prefix)
                part = "head" if inner.startswith(head) else "backbone"
                tensors[f"{role}.{part}.{inner.removeprefix(head)}"] = tensor
        if name.startswith("predictor.") and not is_counter(name):
            tensors[f"query.{name}"] = tensor
    # The backbone is inside a custom wrapper module, so the heads are not taken.
    if not backbone.tensors.keys() <= tensors.keys():
        return backbone
    widths = {"model.head_width": len(matrices[0]), "moco.dim": len(matrices[-1])}
    widths["data.channels"] = backbone.config.data.channels
    account = f"Took a MoCo v3 {config.model.arch} and its heads from {source.file}."
    return Pretrained(config.override(widths), tensors, epochs, account)


def _resnet_config(query: Mapping[str, Tensor], source: Source) -> Config:
    model = any_resnet(query, source).config.model
    return Config.preset("v3").override({"model.arch": model.arch, "model.stem": model.stem})


def _vit_config(query: Mapping[str, Tensor], source: Source) -> Config:
    _, tokens, width = query["pos_embed"].shape
    if width not in _VITS_BY_WIDTH:
        raise UsageError(f"{source} is a ViT of width {width}, not a vit_small or vit_base.")
    sizes = {
        "model.arch": _VITS_BY_WIDTH[width],
        "data.image_size": 16 * round((tokens - 1) ** 0.5),
    }
    return Config.preset("v3-vit-s").override(sizes)


def _their_head(config: Config) -> str:
    return "head." if config.model.is_vit else "fc."


def to_authors_v3_layout(pretrained: Pretrained) -> dict[str, Any]:
    """Return the content of a checkpoint in the official MoCo v3 format, with no optimizer state.

    The authors' linear probe and conversion scripts can read it, but their training cannot resume
    from it.
    """
    model = pretrained.config.model
    state: dict[str, Tensor] = {}
    for role, prefix in _ENCODERS.items():
        if role == "query" or pretrained.weights(role):
            encoder = pretrained.encoder(role)
            state |= encoder.backbone.state_dict(prefix=f"module.{prefix}")
            state |= encoder.head.state_dict(
                prefix=f"module.{prefix}{_their_head(pretrained.config)}"
            )
            state |= encoder.predictor.state_dict(prefix="module.predictor.")
    return {
        "epoch": pretrained.epochs_done,
        "arch": model.resnet or model.arch,
        "state_dict": state,
    }
