"""Resolving `data.backend` and `data.color`, and saying why anything slower was taken."""

from dataclasses import replace
from importlib import import_module

import torch
from packaging.version import Version

from mocofast.data.config import BackendName, DataConfig
from mocofast.data.workers import available_cores
from mocofast.errors import UsageError

_MOST_WORKERS = 16
_OLDEST_DALI = Version("2.2")  # The first whose decoder has `adjust_orientation`.
_INSTALL_DALI = "install mocofast[dali-cuda13] or [dali-cuda12]"


def why_unavailable(backend: str, device: torch.device) -> str | None:
    if backend == "nvjpeg" and device.type != "cuda":
        return "it needs a CUDA GPU"
    if backend == "dali":
        try:
            version = import_module("nvidia.dali").__version__
        except ImportError as error:
            return f"DALI does not import ({error}); {_INSTALL_DALI}"
        if Version(version) < _OLDEST_DALI:
            return f"DALI {version} is older than {_OLDEST_DALI}; {_INSTALL_DALI}"
    return None


def backends_by_speed(device: torch.device) -> list[BackendName]:
    """The order on a CPU is measured: see docs/performance.md."""
    return ["dali", "nvjpeg", "cpu"] if device.type == "cuda" else ["cpu", "dali"]


def resolve(config: DataConfig, device: torch.device) -> tuple[DataConfig, list[str]]:
    """The config with `auto` settled, and notes on what was passed over.

    `color` stays `auto` where the worker processes apply it, which is on CPUs without DALI.
    """
    if config.color == "dali" and config.backend not in ("auto", "dali"):
        raise UsageError(f"data.color=dali needs data.backend=dali, not {config.backend}.")
    wanted = "dali" if config.color == "dali" else config.backend
    notes = []
    for backend in backends_by_speed(device) if wanted == "auto" else [wanted]:
        if not (reason := why_unavailable(backend, device)):
            break
        notes.append(f"The {backend} backend is unavailable: {reason}.")
    else:
        raise UsageError(f"{notes[0]} Or use --data.backend auto --data.color auto.")

    color, workers = config.color, config.workers
    if color == "auto" and device.type == "cuda":
        color = "fused"
    elif color == "auto" and backend == "dali":
        color = "dali"
    if workers is None:
        # Only the `cpu` backend on a GPU machine has the cores to itself.
        alone = backend == "cpu" and device.type == "cuda"
        workers = min(_MOST_WORKERS, max(1, available_cores() // (1 if alone else 2)))
    return replace(config, backend=backend, color=color, workers=workers), notes
