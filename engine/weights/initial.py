"""Starting a new run from the weights in `model.init`: the config values and tensors it takes."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.timm_name import TimmName, names_the_network
from mocofast.engine.models.transformers_model import completed_arch
from mocofast.engine.weights.loading import load_pretrained
from mocofast.engine.weights.pretrained import (
    Pretrained,
    Shapes,
    build_unfilled,
    shapes_of,
    with_prefix_removed,
)

log = logging.getLogger(__name__)


def load_init(config: Config) -> Pretrained:
    """Load the weights that `model.init` names.

    `model.arch` describes them only if the user set it. A preset's value does not tell what a file
    holds, and a mistake could go unnoticed: ViTs with 6 and with 12 heads have the same tensors.
    """
    arch = config.model.arch if "model.arch" in config.named else None
    return load_pretrained(config.model.init, arch, config.data.image_size)


def with_arch_of_weights(config: Config, load: Callable[[], Pretrained]) -> Config:
    """Return the config with the backbone and the normalisation of the run's initial weights.

    Values that the user set are kept. `load` returns the weights of `model.init`. A resumed run
    takes the values from its stored config instead.
    """
    arch, init = config.model.arch, config.model.init
    folder = RunFolder(config.out)
    if config.out and any(folder.checkpoints.glob("step-*.pt")):
        # A resumed run does not need the weights that it started from.
        if arch != "auto" and not init and not config.model.is_transformers:
            return config
        return _following(config, folder.stored_config() or load_pretrained(config.out).config)
    if init:
        return _following(config, load().config)
    if arch == "auto":
        raise UsageError(
            "model.arch is auto, so the run needs weights to start from. Set --model.init, "
            "such as hf-hub:timm/resnet50.a1_in1k."
        )
    if config.model.is_transformers:
        return config.derive({"model.arch": completed_arch(arch)})
    if config.out and (name := TimmName.of(arch)).tag:
        raise UsageError(
            f"model.arch loads no weights, so {arch} would start from random ones. Add "
            f"--model.init hf-hub:timm/{name.name}.{name.tag}, or to train from scratch use "
            f"--model.arch {replace(name, tag='')}."
        )
    return config


def lacks_head(source: Pretrained, config: Config) -> bool:
    """Return whether `source` has no projection head, or has heads that do not fit this config."""
    if not (theirs := _heads(source.weights())):
        return True
    config = _following(config, source.config)
    return theirs != _heads(build_unfilled(partial(Encoder, config), config).state_dict())


def initial_weights(
    source: Pretrained, config: Config, live: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], str]:
    """Return the tensors that a new run starts from, and a hash of the weights in `source`.

    The source's query encoder initialises each encoder in `live`, which is the run's state by name.
    Heads that do not fit are left out.
    """
    init, size = config.model.init, config.data.image_size
    if (stem := source.config.model.stem) != config.model.stem:
        raise UsageError(f"{init} has the {stem} stem. Leave out --model.stem.")
    log.info(source.account or f"Took the query encoder of {init}.")

    weights = source.at_size(size).with_channels(config.data.channels).weights()
    if _heads(weights) != _heads(with_prefix_removed(live, "query.")):
        kind = "another" if _heads(weights) else "no"
        log.info(f"{init} has {kind} head for pretraining, so the run starts with a new one.")
        weights = {name: t for name, t in weights.items() if name.startswith("backbone.")}
    named = {f"{role}.{name}": t for role in ("query", "key") for name, t in weights.items()}
    taken = {name: t for name, t in named.items() if name in live or name.startswith("query.")}
    return taken, source.digest()


def _following(config: Config, theirs: Config) -> Config:
    channels = theirs.data.channels
    values: dict[str, Any] = {"model.stem": theirs.model.stem, "data.channels": channels}
    # If the weights state no normalisation, their config holds only defaults, which are not taken.
    if "augment.mean" in theirs.named and config.named.get("data.channels", channels) == channels:
        values |= {"augment.mean": theirs.augment.mean, "augment.std": theirs.augment.std}
        values |= {"data.value_range": theirs.data.value_range} if channels != 3 else {}
    if not config.model.is_timms:
        del values["model.stem"]
    values = {key: value for key, value in values.items() if key not in config.named}
    arch, stored = config.model.arch, TimmName.of(theirs.model.arch)
    is_their_short_name = config.model.is_transformers and names_the_network(
        arch, theirs.model.arch
    )
    if arch == "auto" or "model.arch" not in config.named or is_their_short_name:
        values["model.arch"] = theirs.model.arch
    elif TimmName.of(arch) != stored and names_the_network(arch, theirs.model.arch):
        values["model.arch"] = str(replace(TimmName.of(arch), arguments=stored.arguments))
    return config.derive(values)


def _heads(weights: Mapping[str, Tensor]) -> Shapes:
    return shapes_of({name: t for name, t in weights.items() if not name.startswith("backbone.")})
