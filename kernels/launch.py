"""How kernels are registered with torch and launched, and how the audit watches that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake

from mocofast.kernels.dispatch import INTERPRETED

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

# An H100's count. A constant keeps the order of every sum the same on all cards.
MULTIPROCESSORS = 132
# By operator name. The audit calls a launcher itself, to see the launches inside an operator.
LAUNCHERS: dict[str, Callable[..., Any]] = {}

# Global, because torch's dispatcher and autograd stand between an observer and the launches.
_observers: list[Callable[["Launch"], None]] = []
_wide_tiles = INTERPRETED  # Like TRITON_INTERPRET itself, it holds for the whole process.


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    flops: int


def operator(*, mutates: Sequence[str] = ()) -> Callable[[Launcher], Launcher]:
    """Register a launcher with `torch.library`.

    A launcher only allocates and launches, and `launch` skips fake tensors,
    so it is its own shape function too.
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
    """Launch on the device of the first argument. `flops` tells the audit of matrix products."""
    for observer in _observers:
        observer(Launch(kernel, grid, args, constants, flops))
    if not (is_fake(args[0]) or args[0].is_meta):
        with torch.cuda.device_of(args[0]):
            major, minor = torch.cuda.get_device_capability() if args[0].is_cuda else (0, 0)
            kernel[grid](*args, **for_architecture(constants, 10 * major + minor))


def for_architecture(constants: dict[str, Any], arch: int) -> dict[str, Any]:
    """An option such as `maxnreg_on_sm_90` is Triton's `maxnreg` there, and dropped elsewhere."""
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
    """A kernel's argument for `range`, which Triton pipelines where it does not a `while`.

    Triton 3.6's interpreter can loop only up to a constant.
    """
    return tl.constexpr(count) if INTERPRETED else count


def tile(on_gpu: int, interpreted: int) -> int:
    """The interpreter pays per program, so it gets fewer, larger tiles."""
    return interpreted if _wide_tiles else on_gpu
