"""Building the backbone that `model.arch` names: our ResNet, timm's, transformers' or the user's.

A backbone is any module that maps normalised images `[N, C, H, W]` to pooled features.
"""

from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import RESNETS, AnyConfig, Config
from mocofast.engine.models.own import build_own
from mocofast.engine.models.resnet import ResNet
from mocofast.engine.models.timm_name import TimmName
from mocofast.engine.models.transformers_model import TransformersBackbone, completed_arch
from mocofast.engine.models.vit import TIMM_FORMS, start_as_in_moco_v3

# timm builds these models with different arguments, depending on whether it loads weights.
_WITH_WEIGHTS = {"fbnetc_100": {"bn_eps": 1e-3}}
_WITHOUT_WEIGHTS = {"fbnetc_100": {"bn_eps": 1e-5}}


def make_backbone(config: Config) -> nn.Module:
    model = config.model
    if model.resnet:
        starts_as_identity = model.zero_init_residual
        # MoCo v3 and timm both zero each block's last BatchNorm scale.
        if starts_as_identity is None:
            starts_as_identity = config.moco.method.starts_as_identity or model.arch != model.resnet
        return ResNet(model.resnet, model.stem, starts_as_identity, config.data.channels)
    if model.is_own:
        return build_own(model.arch, config.train.seed)
    if model.is_transformers:
        return TransformersBackbone.of(model.arch, config.data.channels)
    import timm  # The import takes seconds, so it is left until it is needed.

    name, arguments = timm_form(config)
    remedies = []
    if "img_size" in arguments and config.backbone_sizes != [config.data.image_size]:
        remedies = ["If it takes only one size of image, use --train.growth '[]' and no patches."]
        # timm then resamples the position embedding in each pass, and pads to whole patches.
        arguments = arguments | {"dynamic_img_size": True, "dynamic_img_pad": True}
    try:
        backbone: nn.Module = timm.create_model(name, num_classes=0, **arguments)
    except (TypeError, AssertionError, RuntimeError, ValueError, LookupError) as error:
        raise UsageError(
            f"timm cannot build {name} with {arguments}: {error}", *remedies
        ) from error
    if model.arch in TIMM_FORMS:
        start_as_in_moco_v3(backbone)
    return backbone


def timm_form(config: Config) -> tuple[str, dict[str, Any]]:
    """Return the model name and the arguments with which timm builds the config's backbone."""
    import timm

    model, named = config.model, TimmName.of(config.model.arch)
    name, arguments = named.name, _WITHOUT_WEIGHTS.get(named.name, {}) | named.arguments
    if not timm.is_model(name):
        close = get_close_matches(name, timm.list_models(), n=3)
        hint = f"Did you mean {', '.join(close)}?" if close else "See `timm.list_models()`."
        raise UsageError(f"timm {timm.__version__} has no model {name!r}. {hint}")
    if has_fixed_size(name):
        arguments = arguments | {"img_size": config.data.image_size}
    if config.data.channels != 3:
        arguments = arguments | {"in_chans": config.data.channels}
    if model.drop_path is not None:
        arguments = arguments | {"drop_path_rate": model.drop_path}
    return name, arguments


def _registered(name: str) -> Any:
    """Return timm's pretrained config for the model `NAME` or `NAME.TAG`, if it has one."""
    import timm

    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tagged = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")[:8])
        raise UsageError(f"timm has no weights {name}. It has: {tagged}.") from error


def has_fixed_size(name: str) -> bool:
    """Return whether timm builds the named model for one fixed input resolution."""
    return name not in RESNETS and getattr(_registered(name), "fixed_input_size", False)


def as_timms_weights_need(name: TimmName) -> TimmName:
    return replace(name, arguments=_WITH_WEIGHTS.get(name.name, {}) | name.arguments)


def settings_of_name(arch: str) -> dict[str, Any]:
    """Return the config values that follow from an architecture's name alone.

    They are `model.arch` and, where timm has them on record, the resolution and the normalisation.
    """
    if arch.startswith("transformers/"):
        return {"model.arch": completed_arch(arch)}
    name = TimmName.of(arch)
    settings: dict[str, Any] = {"model.arch": arch}
    if name.tag and (weights := _registered(f"{name.name}.{name.tag}")):
        settings = {"model.arch": str(as_timms_weights_need(name))}
        settings |= {"augment.mean": weights.mean, "augment.std": weights.std}
        settings["data.image_size"] = weights.input_size[-1]
    elif arch.startswith("timm/") and has_fixed_size(name.name):
        settings["data.image_size"] = _registered(name.name).input_size[-1]
    return settings


def feature_width(backbone: nn.Module, config: AnyConfig) -> int:
    """Return the length of the feature vector that the backbone gives for an image.

    timm's models state it, and some of them have a hidden layer after the pooling, whose width then
    counts. Any other backbone is measured with a trial pass.
    """
    if config.model.is_timms:
        attributes = vars(backbone)
        return int(attributes.get("head_hidden_size") or attributes["num_features"])
    shape = 2, config.data.channels, config.data.image_size, config.data.image_size
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            features = deepcopy(backbone).eval()(torch.zeros(shape))
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(
            f"{config.model.arch} fails on images {list(shape)}: {type(error).__name__}: {error}",
            "Change data.image_size or data.channels, or the backbone.",
        ) from error
    if not (isinstance(features, Tensor) and features.ndim == 2):
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UsageError(
            f"{config.model.arch} gives {found}. It must give one tensor [N, features]."
        )
    return features.shape[1]
