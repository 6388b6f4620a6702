"""The details recorded with a benchmark result: device, cores, versions, commit and date."""

import os
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mocofast.engine.runtime.hardware import describe_device

_PACKAGES = ("torch", "torchvision", "triton", "pillow", "numpy")
_DALI_PACKAGES = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")


def _version(*names: str) -> str | None:
    """Return the version of the first of these packages that is installed, or None."""
    return next((d.version for name in names for d in metadata.distributions(name=name)), None)


def _commit() -> str | None:
    """Return the git commit of the running code, or None if it is unknown.

    A copy of the tree without `.git` can name its commit in the variable MOCOFAST_COMMIT.
    """
    checkout = Path(__file__).resolve().parents[1]
    if (checkout / ".git").exists() and shutil.which("git"):
        describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
        return subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return os.environ.get("MOCOFAST_COMMIT")


def stamp(device: torch.device) -> dict[str, Any]:
    versions = {name: _version(name) for name in _PACKAGES}
    versions |= {"dali": _version(*_DALI_PACKAGES), "cuda": torch.version.cuda}
    return {
        "device": describe_device(device),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {"python": platform.python_version(), **versions},
        "commit": _commit(),
        "date": datetime.now(UTC).date().isoformat(),
    }
