"""Models' folders, timm's or transformers', and fetching one from the Hugging Face hub."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from mocofast.errors import UsageError
from mocofast.urls import without_secrets

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
DESCRIPTION, PREPROCESSING = "config.json", "preprocessor_config.json"
# Newer versions of transformers may keep the image processor inside the second file.
PROCESSOR_FILES = (PREPROCESSING, "processor_config.json")
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def download(location: str) -> Path:
    """The folder in the hub's cache. `location` is such as `hf-hub:timm/NAME` or `...@REVISION`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_secrets)  # Its retries quote HF_ENDPOINT.
    repository, _, revision = location.partition(":")[2].partition("@")
    fetch = partial(hf_hub_download, repository, revision=revision or None)
    try:
        description = Path(fetch(DESCRIPTION))
        try:
            fetch(WEIGHTS[0])
        except EntryNotFoundError:
            fetch(WEIGHTS[1])
        if b'"model_type"' in description.read_bytes():
            for name in PROCESSOR_FILES:
                with suppress(EntryNotFoundError):
                    fetch(name)
    except Exception as error:  # The hub's client has many kinds, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot download {location}: {cause}", "Check its name, or give a folder that has it."
        ) from error
    return description.parent


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


def weights_file(folder: Path) -> Path:
    return next(
        (folder / name for name in WEIGHTS if (folder / name).exists()), folder / WEIGHTS[0]
    )
