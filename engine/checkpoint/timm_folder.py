"""timm's folders, on disk or on the Hugging Face hub: `config.json` beside the weights."""

import json
from pathlib import Path
from typing import Any

import torch

from mocofast.engine.config import Config
from mocofast.engine.models.vit import TIMM_FORMS
from mocofast.errors import UsageError

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
DESCRIPTION, WEIGHTS = "config.json", ("model.safetensors", "pytorch_model.bin")
# They change no weight's meaning, or else the config has them.
_HARMLESS_ARGUMENTS = {"img_size", "num_classes", "drop_rate", "drop_path_rate"}


def download(location: str) -> Path:
    """The folder in the hub's cache. `location` is such as `hf-hub:timm/NAME` or `...@REVISION`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = location.partition(":")[2].partition("@")
    try:
        description = hf_hub_download(repository, DESCRIPTION, revision=revision or None)
        try:
            hf_hub_download(repository, WEIGHTS[0], revision=revision or None)
        except EntryNotFoundError:
            hf_hub_download(repository, WEIGHTS[1], revision=revision or None)
    except Exception as error:  # The hub's client has many kinds, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot download {location}: {cause}\nCheck its name, or give a folder that has it."
        ) from error
    return Path(description).parent


def weights_file(folder: Path) -> Path:
    return next(
        (folder / name for name in WEIGHTS if (folder / name).exists()), folder / WEIGHTS[0]
    )


def read_description(folder: Path) -> Config:
    try:
        described = json.loads((folder / DESCRIPTION).read_bytes())
        trained = described.get("pretrained_cfg", described)
        values = {
            "model.arch": _arch(described["architecture"], described.get("model_args") or {}),
            "data.image_size": trained["input_size"][-1],
            "augment.mean": trained["mean"],
            "augment.std": trained["std"],
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{folder / DESCRIPTION} does not describe one of timm's models ({error!r})."
        ) from error
    return Config().override(values)


def _is_usual_pool(name: str, pool: str) -> bool:
    """Newer versions of timm store it, chosen or not."""
    import timm

    if not timm.is_model(name):
        return True  # Building it will say so.
    with torch.random.fork_rng(devices=[]):
        usual, theirs = timm.create_model(name), timm.create_model(name, global_pool=pool)
    return len({(repr(model), vars(model).get("global_pool")) for model in (usual, theirs)}) == 1


def _arch(name: str, arguments: dict[str, Any]) -> str:
    arguments = {key: value for key, value in arguments.items() if key not in _HARMLESS_ARGUMENTS}
    if arguments.get("in_chans") == 3:
        del arguments["in_chans"]
    if "global_pool" in arguments and _is_usual_pool(name, arguments["global_pool"]):
        del arguments["global_pool"]
    if not arguments:
        return f"timm/{name}"
    for arch, form in TIMM_FORMS.items():
        if form == (name, arguments):
            return arch
    raise UsageError(f"This {name} is built with {arguments}, which model.arch cannot express.")
