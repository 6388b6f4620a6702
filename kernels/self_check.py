"""Each Triton kernel against its definition, on this card and this version of Triton."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm import Branch, batch_norm_relu
from mocofast.kernels.color import apply_color
from mocofast.kernels.color_definition import ColorOp
from mocofast.kernels.crop import crop_and_resize
from mocofast.kernels.dispatch import triton_for
from mocofast.kernels.ema import ema_update_
from mocofast.kernels.info_nce import info_nce_with_top1
from mocofast.kernels.sgd import SgdBuffers, SgdRule, sgd_step_

Draw = Callable[..., Tensor]


def _ema(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    keys = [draw(9000), draw(7)]
    ema_update_(keys, [draw(9000), draw(7)], 0.9)
    return keys


def _info_nce(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    q, k, queue = (F.normalize(draw(rows, 128)).to(dtype) for rows in (48, 48, 1008))
    loss, _ = info_nce_with_top1(q.requires_grad_(), k, queue, 0.2)
    return [loss, *torch.autograd.grad(loss, q)]


def _batch_norm(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    def activation(side: int) -> Tensor:
        return draw(16, side, side, 64).to(dtype).permute(0, 3, 1, 2)

    def branch(side: int) -> Branch:
        return Branch(*(t.requires_grad_() for t in (activation(side), draw(64), draw(64))))

    stem, inner, last, projection, plain = (branch(side) for side in (12, 6, 6, 6, 6))
    pooled, moments = batch_norm_relu(stem, 8, pool=True)
    added, _ = batch_norm_relu(inner, 8, pooled.skip)
    projected, _ = batch_norm_relu(last, 8, projection)
    alone, _ = batch_norm_relu(plain, 8)
    outputs = [pooled.main, added.main, added.skip, projected.main, alone.main]
    inputs = [*stem, *inner, *last, *projection, *plain]
    grads = torch.autograd.grad(outputs, inputs, [activation(6) for _ in outputs])
    return [*outputs, *moments, *grads]


def _sgd(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    weights, grad, velocity, copy, key, key_copy = (draw(5008) for _ in range(6))
    copies = copy.to(dtype), key_copy.to(dtype)
    buffers = SgdBuffers(weights, grad, velocity, copies[0], key, copies[1])
    lr, loss_scale = weights.new_tensor([0.5, 2.0])
    sgd_step_(buffers, SgdRule(0.9, 0.1, 0.5), lr, loss_scale, lr > 0)
    return [weights, velocity, key, *copies]


def _noise(draw: Draw, *shape: int) -> Tensor:
    return (draw(*shape) * 60 + 128).clamp(0, 255).to(torch.uint8)


def _color(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    images = _noise(draw, 2, 64, 64, 3)
    ops = [ColorOp.HUE, ColorOp.BRIGHTNESS, ColorOp.CONTRAST, ColorOp.SATURATION, ColorOp.NONE]
    programs = [[*ops, 0.1, 1.3, 0.7, 1.2, 0, sigma] for sigma in (0.0, 0.8)]
    return [apply_color(images, torch.tensor(programs, device=images.device))]


def _crop(draw: Draw, dtype: torch.dtype) -> list[Tensor]:
    pixels = _noise(draw, 60 * 80 * 3)
    windows = [[243, 1, 240, 3, 50, 70, 1], [85, 4800, 80, 1, 20, 25, 0]]
    return [crop_and_resize(pixels, torch.tensor(windows, device=pixels.device), 32)]


EXERCISES = {
    "ema": _ema,
    "info_nce": _info_nce,
    "batch_norm": _batch_norm,
    "sgd": _sgd,
    "color": _color,
    "crop": _crop,
}


def exercise(kernel: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Run one kernel on fixed inputs."""
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return EXERCISES[kernel](lambda *shape: randn(shape).to(device), dtype)


def find_faults(kernels: Iterable[str], device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Why each kernel that fails to compile, or disagrees with its definition, cannot be used."""
    faults = {}
    for kernel in kernels:
        with triton_for([]):
            expected = exercise(kernel, device, dtype)
        try:
            with triton_for([kernel]):
                actual = exercise(kernel, device, dtype)
        except Exception as error:  # Compilers fail in many ways, and all have one remedy.
            faults[kernel] = f"{type(error).__name__}: {error}"
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            gap = (ours.double() - theirs.double()).norm() / theirs.double().norm()
            if not gap <= _tolerance(kernel, theirs.dtype, dtype):
                faults[kernel] = f"differs from its definition by {gap.item():.1e} (relative)"
    return faults


def _tolerance(kernel: str, result: torch.dtype, precision: torch.dtype) -> float:
    if result == torch.uint8:
        return 1e-2
    if precision == torch.float32:
        return 1e-4
    # The definition rounds before the ReLU and the pool, so a few gradients take another path.
    return 1e-1 if kernel == "batch_norm" else 2e-2
