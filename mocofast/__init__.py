"""Fast MoCo pretraining. The public Python API is `__all__` here and in `mocofast.kernels`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mocofast.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from mocofast.engine.config import Config
    from mocofast.engine.pretrained import load_backbone
    from mocofast.engine.trainer import pretrain

__all__ = ["Config", "TrainingError", "UsageError", "load_backbone", "pretrain"]

# Lazy, so that `--help` is instant and TRITON_INTERPRET can be set before Triton is imported.
_HOMES = {"Config": "config", "load_backbone": "pretrained", "pretrain": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mocofast' has no attribute {name!r}")
    return getattr(import_module(f"mocofast.engine.{_HOMES[name]}"), name)
