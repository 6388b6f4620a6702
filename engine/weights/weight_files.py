"""Reading a file of weights, whoever wrote it. Nothing in it is executed."""

import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.checkpoint.files import read_checkpoint
from mocofast.engine.weights.detectron2_layout import read_detectron2
from mocofast.engine.weights.hub import SHARD_INDEX, shards_of
from mocofast.engine.weights.input_settings import ENTRY, KEYS, TIFF_KEY

# Objects that files often hold beside their weights. They always get stand-ins, because torch
# cannot list the objects in a file from before its version 1.6.
_USUAL_OBJECTS = (
    *("argparse.Namespace", "numpy.dtype", "numpy.ndarray", "pathlib.PosixPath"),
    *("numpy.core.multiarray.scalar", "numpy.core.multiarray._reconstruct"),
    *("numpy._core.multiarray.scalar", "numpy._core.multiarray._reconstruct"),
)


class _PassedOver:
    """An inert stand-in for a pickled object that is not a tensor, so that its code never runs.

    Training scripts often store such objects beside their weights, such as a NumPy score or their
    command-line arguments.
    """

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_weights(path: Path) -> dict[str, Any]:
    if path.suffix == ".onnx":
        raise UsageError(
            f"{path} is an ONNX file, which mocofast does not read. Give the run or the classifier "
            "that it was exported from."
        )
    try:
        files = shards_of(path) if path.name.endswith(SHARD_INDEX) else [path]
        first, *others = map(_read_one_file, files)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    for shard in others:
        first.update(shard)
    return first


def _read_one_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        return _read_safetensors(path)
    return read_detectron2(path) if path.suffix == ".pkl" else _read_pickle(path)


def _read_safetensors(path: Path) -> dict[str, Any]:
    path.open("rb").close()  # This raises the system's own error, which safetensors would hide.
    try:
        with safe_open(path, "pt") as file:
            # The tensors are copied, since the file is memory-mapped and may be replaced.
            content = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            return content | {ENTRY: json.loads((file.metadata() or {}).get(ENTRY, "{}"))}
    except (SafetensorError, ValueError) as error:
        raise UsageError(f"{path} is damaged or is not a safetensors file ({error}).") from error


def _read_pickle(path: Path) -> dict[str, Any]:
    objects: list[str] = []
    with suppress(Exception):  # If the file is bad, reading it below reports why.
        objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    stand_ins = [(type(name, (_PassedOver,), {}), name) for name in {*objects, *_USUAL_OBJECTS}]
    unusual = [name for name in objects if name not in _USUAL_OBJECTS] or objects
    needs_code = UsageError(
        f"{path} holds objects that only their own code can load, and none is ever run: "
        f"{', '.join(unusual[:8])}. Where it was written, save the model's state_dict() alone."
    )
    try:
        with torch.serialization.safe_globals([*stand_ins]):
            content = read_checkpoint(path)
    except UsageError as error:
        if objects and isinstance(error.__cause__, pickle.UnpicklingError | None):
            raise needs_code from error
        raise
    if objects and not named_tensors(content):
        raise needs_code
    return content


def stated_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input settings that a mocofast export records, as config values, or else {}."""
    stated = content.get(ENTRY) or getattr(content, "_metadata", {}).get(ENTRY)
    keys = *KEYS, TIFF_KEY
    return {key: stated[key] for key in keys if isinstance(stated, dict) and key in stated}


def named_tensors(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return all tensors in nested dicts, named by their keys joined with dots.

    An optimizer's state is left out.
    """

    def walk(prefix: str, inner: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        for key, value in inner.items():
            name = f"{prefix}{key}".replace("_orig_mod.", "")  # `torch.compile` adds this prefix.
            if isinstance(value, Tensor):
                yield name, value.detach()
            elif isinstance(value, dict) and "param_groups" not in value:
                yield from walk(f"{name}.", value)

    return dict(walk("", content))
