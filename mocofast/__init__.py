"""Fast MoCo pretraining. The public Python API is `__all__` here and in `mocofast.kernels`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mocofast.base.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from mocofast.bench.callables import benchmark
    from mocofast.bench.profile.any_loader import profile_loader
    from mocofast.engine.config import Config
    from mocofast.engine.evaluation.jobs import evaluate
    from mocofast.engine.methods.method import Crops, Method, Queue
    from mocofast.engine.training.method_step import Step, Update
    from mocofast.engine.training.trainer import pretrain
    from mocofast.engine.weights.loading import load_backbone

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Crops",
    "Method",
    "Queue",
    "Step",
    "TrainingError",
    "Update",
    "UsageError",
    "benchmark",
    "evaluate",
    "load_backbone",
    "pretrain",
    "profile_loader",
]

# The module that defines each public name. It is imported on first use, so that `--help` is instant
# and TRITON_INTERPRET can be set before Triton is imported.
_HOMES = {
    "Config": "mocofast.engine.config",
    **dict.fromkeys(("Crops", "Method", "Queue"), "mocofast.engine.methods.method"),
    **dict.fromkeys(("Step", "Update"), "mocofast.engine.training.method_step"),
    "benchmark": "mocofast.bench.callables",
    "evaluate": "mocofast.engine.evaluation.jobs",
    "load_backbone": "mocofast.engine.weights.loading",
    "profile_loader": "mocofast.bench.profile.any_loader",
    "pretrain": "mocofast.engine.training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mocofast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
