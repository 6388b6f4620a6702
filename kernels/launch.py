"""Helpers that register Triton kernels as torch operators, launch them and report launches.

The audit, which counts the work in a training step, watches launches through `observe_launches`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake

from mocofast.kernels.dispatch import INTERPRETED

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

# The number of multiprocessors in an H100. It is a constant, and not read from the device, so that
# every sum is added up in the same order on all GPUs.
MULTIPROCESSORS = 132
# Maps each operator's name to its undecorated launcher. The audit calls these directly, to see the
# launches inside an operator.
LAUNCHERS: dict[str, Callable[..., Any]] = {}

# The observers are global, because torch's dispatcher and autograd lie between an observer and the
# launches, so it cannot be passed as an argument.
_observers: list[Callable[["Launch"], None]] = []
_wide_tiles = INTERPRETED  # Like TRITON_INTERPRET, this holds for the whole process.


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    flops: int


def operator(*, mutates: Sequence[str] = ()) -> Callable[[Launcher], Launcher]:
    """Return a decorator that registers a kernel's launcher as a `torch.library` operator.

    `mutates` names the arguments that the kernel writes to. A launcher only allocates and launches,
    and `launch` skips fake tensors, so the launcher also serves as its own shape function.
    """

    def register(launcher: Launcher) -> Launcher:
        name = f"mocofast::{launcher.__name__.strip('_')}"
        custom = torch.library.custom_op(name, launcher, mutates_args=mutates)
        custom.register_fake(launcher)
        LAUNCHERS[name] = launcher
        return cast(Launcher, custom)

    return register


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, flops: int = 0, **constants: Any
) -> None:
    """Launch a Triton kernel on the device of `args[0]`, and report the launch to any observers.

    Nothing runs for fake or meta tensors. `flops` is the arithmetic in the kernel's matrix
    products, which the audit counts.
    """
    for observer in _observers:
        observer(Launch(kernel, grid, args, constants, flops))
    if not (is_fake(args[0]) or args[0].is_meta):
        with torch.cuda.device_of(args[0]):
            major, minor = torch.cuda.get_device_capability() if args[0].is_cuda else (0, 0)
            kernel[grid](*args, **for_architecture(constants, 10 * major + minor))


def for_architecture(constants: dict[str, Any], arch: int) -> dict[str, Any]:
    """Return the launch options `constants`, with the register limit resolved for the GPU `arch`.

    An option such as `maxnreg_on_sm_90` becomes Triton's `maxnreg` if `arch` is 90, and is dropped
    on any other architecture.
    """
    others = {name: v for name, v in constants.items() if not name.startswith("maxnreg_on_sm_")}
    registers = constants.get(f"maxnreg_on_sm_{arch}")
    return others | {"maxnreg": registers} if registers else others


@contextmanager
def observe_launches(observer: Callable[[Launch], None]) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def loop_bound(count: int) -> Any:
    """Return `count` in the form that a Triton kernel can use as the bound of a `range` loop.

    Under the interpreter that is a constant, since Triton 3.6's interpreter can loop only up to a
    constant. Kernels prefer `range` because the compiler pipelines it, unlike `while`.
    """
    return tl.constexpr(count) if INTERPRETED else count


def tile(on_gpu: int, interpreted: int) -> int:
    """Return the tile size `interpreted` under Triton's interpreter, and `on_gpu` otherwise.

    The interpreter's time grows with the number of programs, so it gets fewer, larger tiles.
    """
    return interpreted if _wide_tiles else on_gpu
