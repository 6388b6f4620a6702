"""The user's own backbone: a module from Python, or `import:MODULE:FUNCTION`.

A config only names it. It can be built while the caller who gave or typed it holds `own_backbone`,
so a name that comes from a checkpoint alone never runs any code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial

import torch
from torch import nn

from mocofast.base.errors import UsageError
from mocofast.base.own_code import imported

_builders: dict[str, Callable[[int], nn.Module]] = {}  # By `model.arch`. Each takes a seed.


@contextmanager
def own_backbone(arch: str | None, module: nn.Module | None = None) -> Iterator[str | None]:
    """Yields the `model.arch` to go on with. Any other than the user's own passes through."""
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
    """A copy, with the weights that the user's has."""
    require_given(arch)
    original = _builders[arch](seed)
    try:
        copy = deepcopy(getattr(original, "_orig_mod", original))  # Out of `torch.compile`.
    except Exception as error:  # Whatever it holds may object.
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
        raise UsageError(f"{arch} returns a {type(module).__name__}, and no nn.Module.")
    return module
