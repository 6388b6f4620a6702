"""Model folders of timm or transformers: finding their weights, and downloading them.

They come from the Hugging Face hub, where a model is named `hf-hub:OWNER/NAME`.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.base.urls import without_secrets

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
DESCRIPTION, PREPROCESSING = "config.json", "preprocessor_config.json"
# Newer versions of transformers may keep the image processor inside the second file.
PROCESSOR_FILES = (PREPROCESSING, "processor_config.json")
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Added to a name in `WEIGHTS`, this suffix names the file that lists the shards of the weights.
SHARD_INDEX = ".index.json"
WEIGHTS_OR_INDEXES = tuple(name + suffix for name in WEIGHTS for suffix in ("", SHARD_INDEX))


def download(location: str) -> Path:
    """Download a model from the Hugging Face hub, and return its folder in the local cache.

    `location` looks like `hf-hub:timm/NAME`, and may end in `@REVISION`.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_secrets)  # The client's retry messages quote HF_ENDPOINT.
    repository, _, revision = location.partition(":")[2].partition("@")
    fetch = partial(hf_hub_download, repository, revision=revision or None)
    try:
        description = Path(fetch(DESCRIPTION))
        weights = _fetch_weights(fetch)
        if weights.name.endswith(SHARD_INDEX):
            for shard in shards_of(weights):
                fetch(shard.name)
        if b'"model_type"' in description.read_bytes():
            for name in PROCESSOR_FILES:
                with suppress(EntryNotFoundError):
                    fetch(name)
    except Exception as error:  # The hub's client raises many types, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot download {location}: {cause}", "Check its name, or give a folder that has it."
        ) from error
    return description.parent


def _fetch_weights(fetch: Callable[[str], Any]) -> Path:
    from huggingface_hub.errors import EntryNotFoundError

    for name in WEIGHTS_OR_INDEXES:
        with suppress(EntryNotFoundError):
            return Path(fetch(name))
    raise FileNotFoundError(f"Found none of {', '.join(WEIGHTS_OR_INDEXES)}.")


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


def weights_file(folder: Path) -> Path:
    """Return the file that holds the folder's weights, or the index of their shards."""
    candidates = [folder / name for name in WEIGHTS_OR_INDEXES]
    return next(filter(Path.exists, candidates), candidates[0])


def shards_of(index: Path) -> list[Path]:
    """Return the shard files that an index of sharded weights lists. They must be in its folder."""
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        if not names:
            raise ValueError("it lists no file")
        return [index.with_name(name) for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is no index of sharded weights ({error!r}).") from error
