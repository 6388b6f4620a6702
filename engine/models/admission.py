"""Checking with a trial pass that a third-party backbone can be pretrained, before a run starts."""

from collections import Counter
from typing import NoReturn

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.methods.registry import required_method
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.fixed_input import outputs_agree
from mocofast.engine.models.pretraining_layers import BATCH_NORMS, PassContext, swap_layers

_IMAGES = 2


def require_trainable(config: Config) -> None:
    """Raise `UsageError` unless the method is available and the backbone can be pretrained.

    The backbone gets a trial pass at each of its input sizes. Our own ResNets need no trial.
    """
    required_method(config.moco.mechanism)
    if config.model.resnet:
        return
    with torch.random.fork_rng(devices=[]):
        for size in reversed(config.backbone_sizes):
            encoder = Encoder(config).train()
            if problem := _odd_structure(encoder.backbone) or _odd_pass(encoder, config, size):
                _refuse(config, problem)


def _refuse(config: Config, problem: str) -> NoReturn:
    raise UsageError(
        f"{config.model.arch} cannot be pretrained: {problem}. Use another model.arch."
    )


def _odd_structure(backbone: nn.Module) -> str | None:
    names = dict(backbone.named_parameters(remove_duplicate=False)).keys()
    if shared := names - dict(backbone.named_parameters()).keys():
        return f"it uses {min(shared)} in two places"
    for name, module in backbone.named_modules():
        is_known = isinstance(module, BATCH_NORMS) and (
            type(module).forward is nn.BatchNorm2d.forward
            or type(module).__name__ == "BatchNormAct2d"
        )
        keeps_statistics = getattr(module, "running_var", None) is not None
        if keeps_statistics != is_known:
            return f"its {name} is a {type(module).__name__}, which cannot take BN groups"
    return None


def _odd_pass(encoder: Encoder, config: Config, size: int) -> str | None:
    backbone = encoder.backbone
    norms = swap_layers(encoder, PassContext(seeds=torch.arange(_IMAGES)), config.model)
    calls = Counter[nn.Module]()
    for norm in norms:
        norm.register_forward_hook(lambda module, *_: calls.update([module]))
    images = torch.randn(_IMAGES, config.data.channels, size, size)
    images = images.contiguous(memory_format=torch.channels_last)
    again = images.clone()  # The backbone may change its input in place.
    buffers = {name: buffer.clone() for name, buffer in backbone.named_buffers()}
    generator_state = torch.get_rng_state()
    try:
        features = backbone(images)
    except Exception as error:  # Models reject an input with many types of error.
        key = "data.image_size" if size == config.data.image_size else "train.growth"
        key = key if size in config.view_sizes else "moco.mechanism"
        raise UsageError(
            f"{config.model.arch} fails on images of {size} px: {error}",
            f"Change {key}, or use another model.arch.",
        ) from error

    if not isinstance(features, Tensor) or features.shape != (_IMAGES, encoder.features):
        return "it does not give one vector of features for each image"
    if not torch.equal(generator_state, torch.get_rng_state()):
        return "it draws random numbers outside Dropout and DropPath, so no resume would be exact"
    if changed := [n for n, now in backbone.named_buffers() if not torch.equal(now, buffers[n])]:
        return f"it changes {changed[0]} as it runs"
    encoder.predictor(encoder.head(features)).sum().backward()
    if any(calls[norm] != 1 for norm in norms):
        return "a pass does not use each of its BatchNorm layers once"
    if unused := [n for n, p in backbone.named_parameters() if p.requires_grad and p.grad is None]:
        return f"its features do not depend on {unused[0]}"
    # A second pass reveals draws from Python's or NumPy's generator, and state outside the buffers.
    if not outputs_agree(features, backbone(again)):
        return (
            "two passes over the same images give different features, so no resume would be exact"
        )
    return None
