"""The C++ passes against the reference, as this compiler built them for this processor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.cpu.layer import cpp_batch_norm_relu
from mocofast.kernels.batch_norm.cpu.library import DTYPES
from mocofast.kernels.batch_norm.reference import Branch, batch_norm_relu_reference
from mocofast.kernels.comparison import Fault

_SHAPE, _GROUP_SIZE = (6, 77, 5, 3), 3  # Whole vectors of channels, and a remainder.
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def why_cpp_cannot_run(dtype: torch.dtype) -> str | None:
    """It also builds the library, unless that is in the cache."""
    if dtype not in DTYPES:
        return "it takes only bf16 and fp32"
    for shortcut in ("no", "an identity", "a projection"):
        try:
            found = _results(cpp_batch_norm_relu, shortcut, dtype)
        except Fault as error:
            return str(error)
        wanted = _results(batch_norm_relu_reference, shortcut, torch.float64)
        for ours, theirs in zip(found, wanted, strict=True):
            if not (ours - theirs).norm() <= _TOLERANCE[dtype] * theirs.norm():
                return f"it FAILED its self-check, in a layer with {shortcut} shortcut"
    return None


@torch.enable_grad()
def _results(layer: Callable[..., Any], shortcut: str, dtype: torch.dtype) -> list[Tensor]:
    """The output, the moments and all gradients, from numbers that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, generator=generator) + 0.5
        return values.bfloat16().to(dtype).requires_grad_()

    def branch() -> Branch:
        wide = torch.promote_types(dtype, torch.float32)
        return Branch(draw(_SHAPE, dtype), draw(_SHAPE[1:2], wide), draw(_SHAPE[1:2], wide))

    main, other = branch(), branch()
    forms: dict[str, Branch | Tensor] = {"an identity": other.x, "a projection": other}
    y, moments = layer(main, _GROUP_SIZE, forms.get(shortcut))
    arriving = [draw(_SHAPE, dtype) for _ in range(1 if shortcut == "no" else 2)]
    grads = torch.autograd.grad(y[: len(arriving)], (*main, *other), arriving, allow_unused=True)
    return [y.main, *moments, *(grad for grad in grads if grad is not None)]
