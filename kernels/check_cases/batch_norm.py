"""The start-up check cases for the fused BatchNorm layer, with its shortcut, ReLU and pool."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import EPSILON, Branch, max_pool
from mocofast.kernels.batch_norm.tiles import DEFAULT_TILES
from mocofast.kernels.check_cases.case import FP32_TOLERANCE, TOLERANCE, Case, Noise
from mocofast.kernels.comparison import Expected, Tensors, norm

_CPP_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


class _Twins:
    """A stand-in for `Peers` that simulates three ranks, all holding this rank's samples.

    The results equal those of a single rank, except that the unbiased variance counts more samples.
    """

    size = 3

    def gather(self, local: Tensor) -> Tensor:
        return torch.cat([local] * self.size)

    def mean(self, local: Tensor) -> Tensor:
        return local


def _to_grid_(values: Tensor, steps: int) -> Tensor:
    return values.mul_(steps).round_().div_(steps)


@dataclass(frozen=True, kw_only=True)
class BatchNormCase(Case):
    """A check of one fused BatchNorm layer against plain torch, forward and backward.

    `consumers` is the number of gradients that flow back into the layer's output. It is 0 for a
    layer of the key encoder, which has no backward pass.
    """

    kernel = "batch_norm"
    in_cpp: ClassVar[bool] = False

    shape: tuple[int, ...]
    dtype: torch.dtype
    group_size: int
    shortcut: Literal["none", "identity", "projection"]
    pool: bool
    consumers: int
    # The number of splits in the input's precomputed `known_sums`, or None if it has no such sums.
    known_splits: int | None = None
    tiles: str = DEFAULT_TILES
    synchronised: bool = False

    def make_inputs(self, noise: Noise) -> Tensors:
        channels = self.shape[1]

        def activation(shape: tuple[int, ...] = self.shape) -> Tensor:
            return noise.activation(shape, self.group_size, self.dtype)

        def branch(prefix: str) -> Tensors:
            sign = torch.where(noise(channels) < -1, -1, 1)
            return {
                f"{prefix}input": activation(),
                f"{prefix}scale": sign * (1 + 0.5 * noise(channels).tanh()),
                f"{prefix}shift": 0.5 * noise(channels),
            }

        inputs = branch("")
        if self.shortcut == "identity":
            inputs["shortcut input"] = activation()
        elif self.shortcut == "projection":
            inputs |= branch("shortcut ")
        x = inputs["input"]
        if self.pool:
            # The inputs are rounded to a grid, so that any two are equal or clearly apart, and all
            # max-pool implementations pick the same one.
            x = _to_grid_(x, 32)[:, :, ::2, ::2]
        for n in range(self.consumers):
            # BatchNorm's backward removes a gradient's mean and its component along x, so this
            # gradient is given both.
            grad = activation(x.shape).add_(x, alpha=0.5)
            # On this grid, two gradients add up exactly in bf16, so their sums can be checked to
            # fp32's tolerance.
            inputs[f"grad {n}"] = _to_grid_(grad, 16).clamp_(-8, 8)
        return inputs

    def _leaves_and_grads(self, inputs: Tensors) -> tuple[Tensors, list[Tensor]]:
        leaves = {
            name: tensor.detach().requires_grad_(self.consumers > 0)
            for name, tensor in inputs.items()
            if not name.startswith("grad")
        }
        return leaves, [inputs[f"grad {n}"] for n in range(self.consumers)]

    def run(self, inputs: Tensors) -> Tensors:
        leaves, grads = self._leaves_and_grads(inputs)
        x, scale, shift, *other = leaves.values()
        shortcut = Branch(*other) if self.shortcut == "projection" else leaves.get("shortcut input")
        with torch.set_grad_enabled(self.consumers > 0):
            y, moments = batch_norm_relu(
                Branch(x, scale, shift), self.group_size, shortcut, self.pool,
                in_triton=not self.in_cpp, in_cpp=self.in_cpp, tiles=self.tiles,
                known_sums=self._known_sums(x.detach()),
                peers=_Twins() if self.synchronised else None,
            )  # fmt: skip
        outputs = {"output": y.main.detach()}
        for prefix, pairs in zip(("", "shortcut "), moments, strict=False):
            outputs[f"{prefix}mean"], outputs[f"{prefix}variance"] = pairs.unbind(1)
        if grads:
            found = torch.autograd.grad(y[: len(grads)], list(leaves.values()), grads)
            outputs |= {f"{name}'s gradient": g for name, g in zip(leaves, found, strict=True)}
        return outputs

    def _known_sums(self, x: Tensor) -> Tensor | None:
        if self.known_splits is None:
            return None
        # The sums are taken in float64, since an error in them would be blamed on the kernel.
        groups = (group.double() for group in x.split(self.group_size))
        sums = [torch.stack([g.sum((0, 2, 3)), g.square().sum((0, 2, 3))]) for g in groups]
        shares = (torch.stack(sums)[:, None] / self.known_splits).float()
        return shares.repeat(1, self.known_splits, 1, 1)

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # The reference takes one BN group at a time, or its fp32 copies would need more memory than
        # a training step does.
        groups = []
        for start in range(0, self.shape[0], self.group_size):
            rows = slice(start, start + self.group_size)
            group = {name: t[rows].float() if t.ndim == 4 else t for name, t in inputs.items()}
            groups.append(self._expect_of_group(group, outputs["output"][rows] > 0))

        expected = {}
        for name in groups[0]:
            parts = [group[name] for group in groups]
            if name.endswith(("mean", "variance")):
                expected[name] = Expected(torch.stack(parts), FP32_TOLERANCE)
            elif parts[0].ndim == 1:
                expected[name] = Expected(torch.stack(parts).sum(0), FP32_TOLERANCE)
            else:
                # With few pixels in a BN group, BatchNorm cancels nearly all of a gradient, so the
                # norm that the error is measured against has a floor.
                least = 0.25 * norm(inputs["grad 0"]) if name.endswith("gradient") else 0.0
                expected[name] = Expected(torch.cat(parts), TOLERANCE[self.dtype], least)
        return expected

    def _expect_of_group(self, inputs: Tensors, kernel_was_positive: Tensor) -> Tensors:
        leaves, grads = self._leaves_and_grads(inputs)
        results = {}

        def batch_norm(prefix: str) -> Tensor:
            x, scale, shift = (leaves[prefix + name] for name in ("input", "scale", "shift"))
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
            results[f"{prefix}mean"] = mean.detach().flatten()
            rows = x[:, 0].numel() * (_Twins.size if self.synchronised else 1)
            results[f"{prefix}variance"] = variance.detach().flatten() * rows / (rows - 1)
            normalized = (x - mean) * (variance + EPSILON).rsqrt()
            return normalized * scale[:, None, None] + shift[:, None, None]

        y = batch_norm("")
        if self.shortcut == "identity":
            y = y + leaves["shortcut input"]
        elif self.shortcut == "projection":
            y = y + batch_norm("shortcut ")
        if self.pool:
            y = max_pool(y)
        results["output"] = y.detach().relu().to(self.dtype)
        if grads:
            # For a value within rounding of zero, either side of the ReLU is right. So the
            # reference uses the kernel's own mask.
            gated = torch.stack(grads).sum(0) * kernel_was_positive
            found = torch.autograd.grad(y, list(leaves.values()), gated)
            for name, grad in zip(leaves, found, strict=True):
                results[f"{name}'s gradient"] = grad.to(self.dtype) if grad.ndim == 4 else grad
        return results


class CppBatchNormCase(BatchNormCase):
    """A check of the C++ version of the fused BatchNorm layer against plain torch.

    Its inputs are so small that the outputs can be held to tighter tolerances than Triton's.
    """

    in_cpp = True

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        expected, most = super().expect(inputs, outputs), _CPP_TOLERANCE[self.dtype]
        return {name: Expected(e.values, min(e.tolerance, most)) for name, e in expected.items()}
