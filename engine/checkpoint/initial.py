"""What a new run takes from `model.init`."""

import logging
from collections.abc import Mapping

from torch import Tensor

from mocofast.engine.checkpoint.loading import load_pretrained
from mocofast.engine.checkpoint.pretrained import shapes_of, with_prefix_removed
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, ModelConfig
from mocofast.errors import UsageError

log = logging.getLogger(__name__)


def with_arch_of_weights(config: Config) -> Config:
    """For `model.arch=auto`. A normalisation that was set by hand stays."""
    if config.model.arch != "auto":
        return config
    # A run that goes on does not need the weights that it started from.
    has_begun = config.out and any(RunFolder(config.out).checkpoints.glob("step-*.pt"))
    if not (has_begun or config.model.init):
        raise UsageError(
            "model.arch is auto, so the run needs weights to start from. Set --model.init, "
            "such as hf-hub:timm/resnet50.a1_in1k."
        )
    theirs = load_pretrained(config.out if has_begun else config.model.init).config
    values: dict[str, object] = {"model.arch": theirs.model.arch, "model.stem": theirs.model.stem}
    if _normalisation(config) == _normalisation(Config()):
        values |= {"augment.mean": theirs.augment.mean, "augment.std": theirs.augment.std}
    return config.override(values)


def _normalisation(config: Config) -> list[float]:
    return [*config.augment.mean, *config.augment.std]


def _network(model: ModelConfig) -> tuple[str, str]:
    """The same for all of its names."""
    name = model.untagged_arch.removeprefix("timm/")
    return "vit_base" if name == "vit_base_patch16_224" else name, model.stem


def initial_weights(config: Config, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Its query encoder, as the start of each encoder in `live`. Other heads are left out."""
    init = config.model.init
    source = load_pretrained(init, known=config)
    theirs = source.config.model
    if _network(theirs) != _network(config.model):
        raise UsageError(
            f"{init} is a {theirs.arch} with the {theirs.stem} stem. Use --model.arch auto, or "
            f"--model.arch {theirs.arch} --model.stem {theirs.stem}."
        )
    log.info(source.account or f"Took the query encoder of {init}.")
    if _normalisation(source.config) != _normalisation(config):
        mean, std = list(source.config.augment.mean), list(source.config.augment.std)
        log.warning(f"{init} was trained with augment.mean {mean} and augment.std {std}.")

    weights = source.at_size(config.data.image_size).weights()
    backbone = {name: tensor for name, tensor in weights.items() if name.startswith("backbone.")}
    if shapes_of(weights) != shapes_of(with_prefix_removed(live, "query.")):
        has_head = len(weights) > len(backbone)
        problem = f"{init} has {'another' if has_head else 'no'} head"
        log.log(logging.WARNING if has_head else logging.INFO, f"{problem}, so a new one is drawn.")
        weights = backbone
    named = {f"{role}.{name}": t for role in ("query", "key") for name, t in weights.items()}
    return {name: t for name, t in named.items() if name in live or name.startswith("query.")}
