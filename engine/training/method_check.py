"""Checking a user's method in a trial step, and naming the line of its code that breaks a rule.

A step is recorded once as a CUDA graph and then replayed, and it must give the same result on any
number of ranks and after a resume. So a method may not, for example, read a tensor on the host or
draw random numbers. The rules are enforced on a CPU too, so that a method also suits a GPU.
"""

import linecache
import pickle
import random
import sys
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.method import Queue
from mocofast.engine.models.backbones import feature_width, make_backbone
from mocofast.engine.models.own import own_backbone
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep

_IMAGES = 8
_READS = "reads a tensor on the host. Keep it a tensor, and choose with `torch.where`"
_SHAPES = "makes a shape depend on a tensor's values. Multiply by a mask instead"
_UPLOADS = "copies numbers to the device. Make that tensor in `setup`"
_DRAWS = "draws random numbers. Use `nn.Dropout` in a head, or compute them from `step.number`"
_MUTATES = (
    "changes the method's state. Make it a tensor in `setup`, and `step.write` it in `update`"
)
_FORBIDDEN = {
    **dict.fromkeys(("item", "tolist", "numpy", "cpu", "equal", "allclose", "__array__"), _READS),
    **dict.fromkeys(
        ("__bool__", "__float__", "__int__", "__index__", "__repr__", "__format__"), _READS
    ),
    **dict.fromkeys(("nonzero", "argwhere", "masked_select", "unique", "bincount"), _SHAPES),
    **dict.fromkeys(("tensor", "new_tensor"), _UPLOADS),
}


def require_rules_kept(config: Config, device: torch.device, samples: int) -> None:
    """Run a trial step of the user's method, and raise `UsageError` if it breaks a step's rules.

    One such rule is to read no tensor on the host. The trial uses a few images and a trivial
    backbone, so that it is quick.
    """
    with torch.random.fork_rng(devices=[]):
        width = feature_width(make_backbone(config), config)
        pool = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * config.data.channels, width)
        with own_backbone(None, _TrivialBackbone(*pool)) as arch:
            plain = {
                "arch": arch,
                "stem": "imagenet",
                "zero_init_residual": None,
                "drop_path": None,
            }
            sizes = {"batch_size": _IMAGES, "micro_batch_size": None}
            small = config.override({"model": plain, "train": sizes, "moco.bn_group_size": _IMAGES})
            _Watcher(small).run_a_step(Ranks(device), samples)


class _TrivialBackbone(nn.Sequential):
    def forward_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self(images), [images]


class _Watcher(TorchFunctionMode):
    """A tracer that refuses the operations which a user's method may not use in a step.

    It follows each line that runs in the method's own modules, and sees each torch call that they
    make.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._lines = config, list[tuple[str, int]]()  # The innermost call is last.
        self._name, self._has_refused = config.moco.method.__name__, False
        classes = config.moco.method.__mro__
        self._modules = {c.__module__ for c in classes if not c.__module__.startswith("mocofast.")}

    def run_a_step(self, ranks: Ranks, samples: int) -> None:
        make_batch, tracer = BatchMaker(self._config, ranks, 1), sys.gettrace()
        batch = make_batch(make_batch.random_views(), 0)
        try:
            self._step = TrainStep(self._config, Runtime(ranks), max(samples, _IMAGES))
            self._tensors = list(self._step.tensors().values())
            sys.settrace(self._follow)
            with self:
                self._step(batch)
        except Exception as error:  # The user's code may raise anything.
            if self._has_refused:
                raise
            self._lines, entry = [], error.__traceback__
            while entry:
                if self._is_the_methods(entry.tb_frame):
                    self._lines.append((entry.tb_frame.f_code.co_filename, entry.tb_lineno))
                entry = entry.tb_next
            self._refuse(f"fails: {type(error).__name__}: {error}".rstrip("."))
        finally:
            sys.settrace(tracer)
        for name, queue in vars(self._step.method).items():
            if isinstance(queue, Queue) and not queue.oldest._version:
                self._refuse(f"never fills `{name}`. Call `step.enqueue` in `update`")

    def _is_the_methods(self, frame: FrameType) -> bool:
        return frame.f_globals.get("__name__") in self._modules

    def _follow(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._is_the_methods(frame):
            return None
        state = self._state()
        if self._lines and state != self._before:
            self._refuse(_DRAWS if state[0] != self._before[0] else _MUTATES)
        self._before: tuple[object, object] = state
        if event != "call":
            self._lines.pop()
        if event != "return":
            self._lines.append((frame.f_code.co_filename, frame.f_lineno))
        return self._follow

    def _state(self) -> tuple[object, object]:
        """Return comparable snapshots of the random generators' state and of the method's state."""
        device, attributes = self._step.runtime.device, vars(self._step.method)
        with torch._C.DisableTorchFunction():
            generators = [torch.get_rng_state()]
            generators += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
            of_torch = [each.numpy().tobytes() for each in generators]
            versions = [tensor._version for tensor in self._tensors]
        held = {n: (id(v), isinstance(v, list | dict) and len(v)) for n, v in attributes.items()}
        return (of_torch, random.getstate(), pickle.dumps(np.random.get_state())), (versions, held)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        problem = _FORBIDDEN.get(name)
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
                problem = _SHAPES
        if self._lines and problem:
            self._refuse(problem)
        return func(*args, **(kwargs or {}))

    def _refuse(self, problem: str) -> NoReturn:
        name, self._has_refused = self._name, True
        if not self._lines:
            raise UsageError(f"A trial step of {name} {problem}.")
        file, line = self._lines[-1]
        code = linecache.getline(file, line).strip()
        raise UsageError(
            f"{file}, line {line}, in a step of {name}:", f"  {code}", f"It {problem}."
        )
