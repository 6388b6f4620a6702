"""Checks that a backbone gives the same features in every pass, and the same as in training."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.models.fixed_input import fixed_output, outputs_agree
from mocofast.engine.weights.pretrained import Pretrained

_ENTRY = "backbone_output"


def require_repeatable(pretrained: Pretrained) -> None:
    """Raise `UsageError` if two passes of the backbone give one image different features."""
    config = pretrained.config
    if config.model.resnet:
        return
    backbone = pretrained.backbone()
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = (fixed_output(backbone, config, images=1) for _ in range(2))
    except Exception as error:  # Models reject an input with many types of error.
        if config.model.is_own or "data.image_size" not in config.named:
            return  # The trial's input is only a guess at what this model takes.
        raise UsageError(
            f"{config.model.arch} fails on images of {config.data.image_size} px: {error}",
            "Use the size that it was trained for.",
        ) from error
    if not outputs_agree(first, second):
        raise UsageError(
            f"{config.model.arch} gives other features for the same image in each pass, even in "
            "eval mode. Turn off whatever it draws at random, such as masking or dropout."
        )


def output_to_store(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the checkpoint entry that holds a user-defined backbone's output for a fixed input.

    The entry lets a later load check that it was given the same module. Any other backbone is fully
    identified by its name, and gets an empty dict.
    """
    if not config.model.is_own:
        return {}
    return {_ENTRY: fixed_output(Pretrained(config, tensors).backbone(), config)}


def require_same_module(arch: str, checkpoint: Mapping[str, Any], location: object) -> None:
    """Raise `UsageError` unless the user's module `arch` computes what it did in training.

    The module gets the checkpoint's weights, and must reproduce the stored output for a fixed
    input. A checkpoint with no such output passes.
    """
    if _ENTRY not in checkpoint:
        return
    config = Config.of_stored_run(checkpoint["config"]).override({"model.arch": arch})
    backbone = Pretrained(config, checkpoint["tensors"]).backbone()
    try:
        with torch.random.fork_rng(devices=[]):
            is_same = outputs_agree(checkpoint[_ENTRY], fixed_output(backbone, config))
        difference = "" if is_same else "gives other features with them"
    except Exception as error:  # The user's code may raise anything.
        difference = f"fails with them ({type(error).__name__}: {error})"
    if difference:
        raise UsageError(
            f"{arch} is not the module that {location} was trained with. It has the same tensors, "
            f"but {difference}, as with another activation, stride or padding.",
            "Give the module as it was. To move the weights into another network on purpose, load "
            "them into the old module, and pass its state_dict() to the new one.",
        )
