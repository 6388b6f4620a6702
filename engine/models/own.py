"""The user's own backbone: a module passed from Python, or `import:MODULE:FUNCTION`.

A config holds only the backbone's name. The backbone can be built only inside `own_backbone`, which
is entered with the module or the name that the user gave. So a name that comes from a checkpoint
alone never runs any code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial

import torch
from torch import nn

from mocofast.base.errors import UsageError
from mocofast.base.own_code import imported

# For each `model.arch`, a function that takes a seed and returns the user's module.
_builders: dict[str, Callable[[int], nn.Module]] = {}


@contextmanager
def own_backbone(arch: str | None, module: nn.Module | None = None) -> Iterator[str | None]:
    """Allow the user's own backbone to be built inside the block, and yield its `model.arch`.

    The backbone is `module`, which is named `python:CLASS`, or else an `arch` that starts with
    `import:`. Any other `arch` is yielded unchanged.
    """
    before = dict(_builders)
    if module is not None:
        if not isinstance(module, nn.Module):
            raise UsageError(f"The backbone is a {type(module).__name__}. Give an nn.Module.")
        arch = f"python:{type(module).__name__}"
        _builders[arch] = lambda _: module
    elif arch and arch.startswith("import:"):
        _builders[arch] = cache(partial(_imported, arch))
    try:
        yield arch
    finally:
        _builders.clear()
        _builders.update(before)


def require_given(arch: str) -> None:
    if arch in _builders:
        return
    if arch.startswith("import:"):
        raise UsageError(
            f"The backbone is {arch}, and no code is run because a file names it. If you trust "
            f"that code, repeat it: --arch {arch}, or in pretraining --model.arch {arch}."
        )
    raise UsageError(
        f"The backbone is a {arch.removeprefix('python:')} that came from Python. Pass such a "
        "module as backbone=, or name a function that builds one: --arch import:MODULE:FUNCTION."
    )


def build_own(arch: str, seed: int) -> nn.Module:
    """Return a copy of the user's backbone `arch` with its weights, on the CPU and in fp32."""
    require_given(arch)
    original = _builders[arch](seed)
    try:
        # `_orig_mod` is the module inside a `torch.compile` wrapper.
        copy = deepcopy(getattr(original, "_orig_mod", original))
    except Exception as error:  # Anything that the module holds may fail to be copied.
        raise UsageError(f"{arch} cannot be copied, and MoCo needs two of it: {error}") from error
    return copy.to("cpu").float()


def _imported(arch: str, seed: int) -> nn.Module:
    function = imported(arch)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = function()
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"{arch} fails: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"{arch} returns a {type(module).__name__}, not an nn.Module.")
    return module
