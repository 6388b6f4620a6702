"""Translating a ResNet's tensor names to and from Detectron2's, and reading such exports safely."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mocofast.base.errors import UsageError
from mocofast.engine.weights.input_settings import ENTRY


def their_name(name: str) -> str:
    name = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
    name = re.sub(r"bn(\d)", r"conv\1.norm", name)
    name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return name if name.startswith("res") else f"stem.{name}"


def _our_name(name: str) -> str:
    name = name.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")
    name = re.sub(r"conv(\d)\.norm", r"bn\1", name.removeprefix("stem."))
    return re.sub(r"^res(\d)", lambda match: f"layer{int(match[1]) - 1}", name)


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only NumPy arrays and plain data, so that a file cannot run code.

    `numpy.ndarray` is replaced by `frombuffer`, which refuses to make arrays of Python objects.
    """

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "builtins.bytearray": bytes,
            "numpy.dtype": np.dtype,
            "numpy.ndarray": lambda shape, dtype, data: np.frombuffer(data, dtype).reshape(shape),
            # NumPy's own pickles call this.
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never loaded")
        return allowed[f"{module}.{name}"]


def read_detectron2(path: Path) -> dict[str, Any]:
    """Read a `.pkl` file that mocofast exported for Detectron2, and refuse any other.

    Return its tensors under torchvision's names, and its input settings under the key `ENTRY`.
    """
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file).load()
            weights = {_our_name(n): torch.tensor(array) for n, array in content["model"].items()}
        except Exception as error:  # A damaged file raises many types of error.
            raise UsageError(f"{path} is not an export for Detectron2: {error}.") from error
    if content.get("__author__") != "mocofast":
        raise UsageError(
            f"{path} is not one of our exports. Detectron2's own ResNets may put their strides "
            "elsewhere and take BGR, so they are not loaded."
        )
    return weights | {ENTRY: content.get(ENTRY)}
