"""A backbone is any module from normalised images `[N, 3, H, W]` to pooled features."""

from difflib import get_close_matches
from typing import Any

from torch import nn

from mocofast.engine.config import Config
from mocofast.engine.models.resnet import ResNet
from mocofast.engine.models.vit import TIMM_FORMS, start_as_in_moco_v3
from mocofast.errors import UsageError


def make_backbone(config: Config) -> nn.Module:
    model = config.model
    if model.resnet:
        starts_as_identity = model.zero_init_residual
        if starts_as_identity is None:  # Both v3 and timm start so.
            starts_as_identity = config.moco.mechanism == "v3" or model.arch != model.resnet
        return ResNet(model.resnet, model.stem, starts_as_identity)
    import timm  # It takes seconds.

    name, arguments = timm_form(config)
    try:
        backbone: nn.Module = timm.create_model(name, num_classes=0, **arguments)
    except (TypeError, AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(f"timm cannot build {name} with {arguments}: {error}") from error
    if model.arch in TIMM_FORMS:
        start_as_in_moco_v3(backbone)
    return backbone


def timm_form(config: Config) -> tuple[str, dict[str, Any]]:
    """The name and the arguments under which timm builds this backbone."""
    import timm

    model = config.model
    name, arguments = TIMM_FORMS.get(model.arch, (model.untagged_arch.removeprefix("timm/"), {}))
    if not timm.is_model(name):
        close = get_close_matches(name, timm.list_models(), n=3)
        hint = f"Did you mean {', '.join(close)}?" if close else "See `timm.list_models()`."
        raise UsageError(f"timm {timm.__version__} has no model {name!r}. {hint}")
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments = arguments | {"img_size": config.data.image_size}
    if model.drop_path is not None:
        arguments = arguments | {"drop_path_rate": model.drop_path}
    return name, arguments


def feature_width(backbone: nn.Module) -> int:
    """Some of timm's models have a hidden layer after the pool."""
    attributes = vars(backbone)
    return int(attributes.get("head_hidden_size") or attributes["num_features"])
