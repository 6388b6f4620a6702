"""Loading a timm model folder, from disk or the Hugging Face hub: `config.json` and the weights."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.config import RESNETS, Config
from mocofast.engine.models.backbones import as_timms_weights_need, has_fixed_size, make_backbone
from mocofast.engine.models.timm_name import LOADER_ARGUMENTS, TimmName
from mocofast.engine.models.vit import TIMM_FORMS
from mocofast.engine.weights.hub import DESCRIPTION, WEIGHTS_OR_INDEXES
from mocofast.engine.weights.networks import Source, find_network
from mocofast.engine.weights.pretrained import (
    Pretrained,
    build_unfilled,
    is_counter,
    loaded_by_timm,
    shapes_of,
)
from mocofast.engine.weights.state_dicts import from_state_dict, mismatch, without_heads
from mocofast.engine.weights.weight_files import named_tensors, read_weights, stated_settings

_ONLY_FOR_TRAINING = re.compile(r"drop_(path_|block_)?rate|\w+_drop_rate|zero_init_last")


def is_described(file: Path) -> bool:
    """Return whether `file` is a timm folder's weights, with timm's `config.json` beside it."""
    with suppress(OSError, ValueError, TypeError):
        return file.name in WEIGHTS_OR_INDEXES and "architecture" in _description(file.parent)
    return False


def from_timm_folder(source: Source, arch: str | None) -> Pretrained:
    """Load the backbone in a timm model folder, as its `config.json` describes it.

    If `arch` names a timm model other than one of our ResNets, that model is built instead, with
    the folder's arguments as its defaults.
    """
    described, settings = _read_description(source.file.parent)
    name = described
    if arch and arch.startswith("timm/") and (asked := TimmName.of(arch)).name not in RESNETS:
        name = TimmName(asked.name, described.arguments | asked.arguments)
    name = as_timms_weights_need(name)
    ours = (arch for arch, form in TIMM_FORMS.items() if name.arguments and TimmName(*form) == name)
    config = Config().override({"model.arch": next(ours, str(name)), **settings})

    state = source.select(named_tensors(read_weights(source.file)))
    if name.name == described.name and not config.model.resnet:
        return _as_timm_loads_it(state, source, config)
    pretrained = from_state_dict(state, source, config)
    if config.model.resnet not in (None, pretrained.config.model.resnet):
        found = pretrained.config.model.arch
        raise UsageError(f"{source} is a {found}, but its {DESCRIPTION} says {described.name}.")
    return replace(pretrained, config=pretrained.config.override({"model.arch": config.model.arch}))


def _as_timm_loads_it(state: dict[str, Tensor], source: Source, config: Config) -> Pretrained:
    """Load `state` through timm, which converts its older tensor layouts, as a `Pretrained`.

    A run later builds the model without weights, so raise `UsageError` if timm builds different
    layers when it loads them.
    """
    backbone = build_unfilled(partial(make_backbone, config), config)
    weights = without_heads(find_network(state, backbone.state_dict(), source)[1], backbone)
    found, wanted = shapes_of(weights), shapes_of(backbone.state_dict())
    refusal = f"{source} is not the {config.model.arch} that its {DESCRIPTION} describes"
    if found.keys() < wanted.keys():  # For some models, timm would leave the rest random.
        raise UsageError(f"{refusal}: {mismatch(found, wanted)}.")
    try:
        theirs = loaded_by_timm(config, weights, config.data.image_size)
    except UsageError as error:
        raise UsageError(f"{refusal}: {mismatch(found, wanted) or error}.") from error
    if repr(theirs) != repr(backbone):
        raise UsageError(
            f"timm builds {config.model.arch} with other layers when it loads weights. State "
            f"those in the `model_args` of {source.file.with_name(DESCRIPTION)}."
        )
    loaded = theirs.state_dict(prefix="query.backbone.")
    tensors = {name: tensor for name, tensor in loaded.items() if not is_counter(name)}
    account = f"Took a {config.model.arch}'s {len(tensors)} tensors from {source}."
    return Pretrained(config, tensors, account=account)


def _description(folder: Path) -> Any:
    return json.loads((folder / DESCRIPTION).read_bytes())


def _read_description(folder: Path) -> tuple[TimmName, dict[str, Any]]:
    """Read a timm folder's `config.json`, and return the model's name and its input settings.

    The settings are config values, such as the resolution, the channels and the normalisation.
    """
    try:
        described = _description(folder)
        name, trained = described["architecture"], described.get("pretrained_cfg", described)
        arguments = {
            key: value
            for key, value in (described.get("model_args") or {}).items()
            if key not in LOADER_ARGUMENTS and not _ONLY_FOR_TRAINING.fullmatch(key)
        }
        channels, height, width = trained["input_size"]
        channels = arguments.pop("in_chans", channels)
        if has_fixed_size(name):
            size = arguments.pop("img_size", None)  # `data.image_size` takes its place.
            if size and not arguments.get("dynamic_img_size"):
                height, width = (size, size) if isinstance(size, int) else size
            if height != width:
                raise UsageError(f"{folder} is for {height} x {width} px. Our views are square.")
        settings = {"augment.mean": trained["mean"], "augment.std": trained["std"]}
        if len(trained["mean"]) not in (1, channels):  # This mean is left over from an RGB model.
            settings = {}
        settings = stated_settings(described) | settings
        settings |= {"data.image_size": width, "data.channels": channels}
        if "global_pool" in arguments and _is_usual_pool(name, arguments["global_pool"]):
            del arguments["global_pool"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        raise UsageError(
            f"{folder / DESCRIPTION} does not describe one of timm's models ({error!r})."
        ) from error
    return TimmName(name, arguments), settings


def _is_usual_pool(name: str, pool: str) -> bool:
    """Return whether `pool` gives the same model as the default `global_pool` of timm's `name`.

    Newer versions of timm store `global_pool` in `config.json` even if nobody chose it.
    """
    import timm

    if not timm.is_model(name):
        return True  # Building the model will report the unknown name.
    with torch.random.fork_rng(devices=[]):
        usual, theirs = timm.create_model(name), timm.create_model(name, global_pool=pool)
    return len({(repr(model), vars(model).get("global_pool")) for model in (usual, theirs)}) == 1
