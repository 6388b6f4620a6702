"""Converting the official DINOv2 and DINOv3 checkpoints to the tensor names of timm's models.

timm's converters do the work, but they drop or resample whatever does not fit the model. So a
network goes to them only if that would lose nothing. Otherwise it is refused here, or left
unchanged for the strict load to report.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.models.timm_name import TimmName
from mocofast.engine.weights.pretrained import shapes_of, with_prefix_removed

State = dict[str, Tensor]

PATCHES = "patch_embed.proj.weight"
_PERIODS = "rope_embed.periods"
_BLOCK_IN_A_CHUNK = re.compile(r"^blocks\.\d+\.(?=\d+\.)")
_BF16_ROUNDING = 2**-7  # The authors store DINOv3's periods in bf16.


def with_authors_pooling(state: Mapping[str, Tensor], config: Config) -> Config:
    """Return the config set to use the class token, if `state` is an official DINOv3 ViT.

    DINOv3's authors take the class token as the features, but timm's model averages the patches by
    default. A `global_pool` that `model.arch` states is kept.
    """
    name = TimmName.of(config.model.arch)
    if not (_prefixes(state, _PERIODS) and re.fullmatch(r"vit_.*dinov3.*", name.name)):
        return config
    name = replace(name, arguments={"global_pool": "token"} | name.arguments)
    return config.override({"model.arch": str(name)})


def with_timms_names(state: Mapping[str, Tensor], backbone: nn.Module) -> State:
    """Return `state` with each official DINOv2 or DINOv3 network in it renamed to fit `backbone`.

    A network is found under any prefix, and keeps that prefix.
    """
    # Each layout is recognised by the name of a tensor that timm's models lack.
    layouts: dict[str, Callable[[State, nn.Module], State]] = {
        "mask_token": _dinov2_vit,
        _PERIODS: _dinov3_vit,
        "downsample_layers.0.0.weight": _convnext,
    }
    state = dict(state)
    for marker, convert in layouts.items():
        prefixes = [] if marker in backbone.state_dict() else _prefixes(state, marker)
        for prefix in prefixes:
            inner = tuple(other for other in prefixes if len(other) > len(prefix))
            own = [name for name in state if name.startswith(prefix) and not name.startswith(inner)]
            network = with_prefix_removed({name: state.pop(name) for name in own}, prefix)
            state |= {prefix + name: t for name, t in convert(network, backbone).items()}
    return state


def _prefixes(state: Mapping[str, Tensor], marker: str) -> list[str]:
    return [name.removesuffix(marker) for name in state if f".{name}".endswith(f".{marker}")]


def _dinov2_vit(state: State, backbone: Any) -> State:
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    if not isinstance(backbone, VisionTransformer):
        return state
    # DINOv2's training code groups the blocks into chunks, in which each block keeps its number.
    state = {_BLOCK_IN_A_CHUNK.sub("blocks.", name): tensor for name, tensor in state.items()}
    found, wanted = shapes_of(state), shapes_of(backbone.state_dict())
    if "register_tokens" in found and "reg_token" in wanted:
        batch, tokens, width = wanted["pos_embed"]
        # The authors' position embedding has one more entry, for the class token.
        wanted["pos_embed"] = torch.Size([batch, tokens + 1, width])
    elif "register_tokens" in found:
        return state
    if any(found.get(name) != wanted.get(name) for name in (PATCHES, "pos_embed", "cls_token")):
        return state
    return dict(checkpoint_filter_fn(dict(state), backbone))


def _dinov3_vit(state: State, backbone: Any) -> State:
    from timm.models.eva import Eva, checkpoint_filter_fn

    if not isinstance(backbone, Eva):
        return state
    wanted, periods = backbone.state_dict(), getattr(backbone.rope, "periods", None)
    if periods is None or shapes_of(state).get(PATCHES) != wanted[PATCHES].shape:
        return state
    theirs = state[_PERIODS].float()
    if theirs.shape != periods.shape or not theirs.allclose(periods, rtol=_BF16_ROUNDING):
        raise UsageError(
            f"The {_PERIODS} of these DINOv3 weights are not those of the model that was named. "
            "Name the model that they were saved from, with its num_heads and rope_temperature."
        )
    state = dict(state)
    for name in [name for name in state if name.endswith("attn.qkv.bias")]:
        state[name] = state[name] * state.get(f"{name}_mask", 1)
        if state[name].chunk(3)[1].any():
            raise UsageError(
                f"These DINOv3 weights have a bias for the attention's keys, in {name}, and "
                "timm's model has none. Pass the authors' model as a module of your own."
            )
        if name.replace("qkv.bias", "q_bias") not in wanted and state.pop(name).any():
            raise UsageError(
                f"These DINOv3 weights need {name}, which the model that was named lacks. "
                "Name its variant that ends in _qkvb, or add qkv_bias=True in brackets."
            )
    return dict(checkpoint_filter_fn(state, backbone))


def _convnext(state: State, backbone: Any) -> State:
    """Rename a DINOv3 ConvNeXt's tensors for timm, or return them unchanged if they do not fit.

    DINOv3's ConvNeXts use the tensor names of the original ConvNeXt.
    """
    from timm.models.convnext import ConvNeXt, checkpoint_filter_fn

    if isinstance(backbone, ConvNeXt):
        # The converter reshapes each matrix to fit the model, which raises for another model.
        with suppress(KeyError, RuntimeError):
            return dict(checkpoint_filter_fn(state, backbone))
    return state
