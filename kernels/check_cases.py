"""One call of each kernel, with random inputs and the result that plain fp32 torch expects.

Triton compiles a kernel anew for each dtype, absent argument and class of size. So a case has the
sizes and the form of a call that a run really makes, and launches the same compiled variants.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import EPSILON, Branch, max_pool
from mocofast.kernels.color import apply_color
from mocofast.kernels.color_reference import ColorOp, color_reference
from mocofast.kernels.crop import crop_and_resize, crop_reference
from mocofast.kernels.ema import ema_update_
from mocofast.kernels.info_nce import info_nce_reference, info_nce_with_top1
from mocofast.kernels.sgd import SgdBuffers, SgdRule, sgd_reference_, sgd_step_

Tensors = dict[str, Tensor]

# The relative error of a result that is stored in, or has passed through, each dtype.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_FP32_TOLERANCE = _TOLERANCE[torch.float32]


class Expected(NamedTuple):
    """The error's norm may be `tolerance` times that of `values`, or of `least_norm` if larger."""

    values: Tensor
    tolerance: float
    least_norm: Tensor | float = 0.0


class Noise:
    """Normal numbers that are the same on any device, and quick to draw by the hundred million."""

    _PERIOD = 100_003  # A prime, so that it lines up with no tensor's rows.

    def __init__(self, device: torch.device) -> None:
        table = torch.randn(2 * self._PERIOD, generator=torch.Generator().manual_seed(0))
        # On a coarse grid, two numbers are equal or clearly apart, so all max-pools agree.
        self._table, self._start = ((32 * table).round() / 32).to(device), 0
        self.device = device

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._start = (self._start + 7919) % self._PERIOD
        period = self._table[self._start : self._start + self._PERIOD].to(dtype)
        count = torch.Size(shape).numel()
        return period.repeat(count // self._PERIOD + 1)[:count].view(shape)

    def pixels(self, *shape: int) -> Tensor:
        return (128 + 60 * self(*shape)).clamp(0, 255).to(torch.uint8)


class Case(ABC):
    kernel: ClassVar[str]

    @abstractmethod
    def make_inputs(self, noise: Noise) -> Tensors: ...

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """The kernel's outputs. It leaves `inputs` as they are."""

    @abstractmethod
    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]: ...


@dataclass(frozen=True, kw_only=True)
class BatchNormCase(Case):
    """`consumers` is the number of gradients that come back, and 0 in the key encoder."""

    kernel = "batch_norm"

    shape: tuple[int, ...]
    dtype: torch.dtype
    group_size: int
    shortcut: Literal["none", "identity", "projection"]
    pool: bool
    consumers: int

    def make_inputs(self, noise: Noise) -> Tensors:
        samples, channels, height, width = self.shape

        def activation(rows: int, columns: int) -> Tensor:
            return noise(samples, rows, columns, channels, dtype=self.dtype).permute(0, 3, 1, 2)

        def branch(prefix: str) -> Tensors:
            sign = torch.where(noise(channels) < -1, -1, 1)
            return {
                f"{prefix}input": activation(height, width) + 0.5,
                f"{prefix}scale": sign * (1 + 0.5 * noise(channels).tanh()),
                f"{prefix}shift": 0.5 * noise(channels),
            }

        inputs = branch("")
        if self.shortcut == "identity":
            inputs["shortcut input"] = activation(height, width)
        elif self.shortcut == "projection":
            inputs |= branch("shortcut ")
        size = ((height + 1) // 2, (width + 1) // 2) if self.pool else (height, width)
        return inputs | {f"grad {n}": activation(*size) for n in range(self.consumers)}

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
                Branch(x, scale, shift), self.group_size, shortcut, self.pool, in_triton=True
            )
        outputs = {"output": y.main.detach()}
        for prefix, pairs in zip(("", "shortcut "), moments, strict=False):
            outputs[f"{prefix}mean"], outputs[f"{prefix}variance"] = pairs.unbind(1)
        if grads:
            found = torch.autograd.grad(y[: len(grads)], list(leaves.values()), grads)
            outputs |= {f"{name}'s gradient": g for name, g in zip(leaves, found, strict=True)}
        return outputs

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # Group by group, or the fp32 copies would take more memory than a training step does.
        groups = []
        for start in range(0, self.shape[0], self.group_size):
            rows = slice(start, start + self.group_size)
            group = {name: t[rows].float() if t.ndim == 4 else t for name, t in inputs.items()}
            groups.append(self._expect_of_group(group, outputs["output"][rows] > 0))

        expected = {}
        for name in groups[0]:
            parts = [group[name] for group in groups]
            if name.endswith(("mean", "variance")):
                expected[name] = Expected(torch.stack(parts), _FP32_TOLERANCE)
            elif parts[0].ndim == 1:
                expected[name] = Expected(torch.stack(parts).sum(0), _TOLERANCE[self.dtype])
            else:
                # With only a few rows in a group, BatchNorm cancels nearly all of a gradient.
                least = 0.25 * norm(inputs["grad 0"]) if name.endswith("gradient") else 0.0
                expected[name] = Expected(torch.cat(parts), _TOLERANCE[self.dtype], least)
        return expected

    def _expect_of_group(self, inputs: Tensors, kernel_was_positive: Tensor) -> Tensors:
        leaves, grads = self._leaves_and_grads(inputs)
        results = {}

        def batch_norm(prefix: str) -> Tensor:
            x, scale, shift = (leaves[prefix + name] for name in ("input", "scale", "shift"))
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
            results[f"{prefix}mean"] = mean.detach().flatten()
            results[f"{prefix}variance"] = x.detach().var((0, 2, 3))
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
            # Within rounding of zero, either side of the ReLU is right. So take the kernel's.
            gated = torch.stack(grads).sum(0) * kernel_was_positive
            found = torch.autograd.grad(y, list(leaves.values()), gated)
            for name, grad in zip(leaves, found, strict=True):
                results[f"{name}'s gradient"] = grad.to(self.dtype) if grad.ndim == 4 else grad
        return results


@dataclass(frozen=True, kw_only=True)
class InfoNceCase(Case):
    kernel = "info_nce"
    _TEMPERATURE = 0.2
    _LOGITS_AT_ONCE = 1 << 24

    queries: int
    negatives: int
    dim: int
    dtype: torch.dtype

    def make_inputs(self, noise: Noise) -> Tensors:
        # Keys in all directions would cancel, and leave no trace in the gradient.
        centre = 1 + noise(self.dim).abs()
        q = centre + 2 * noise(self.queries, self.dim)
        # Reversed, since the noise repeats: a query's twin in the queue would tie with its key.
        queue = centre + 2 * noise(self.negatives, self.dim).flip(1)
        k = q.clone()
        k[::2] = noise(*k[::2].shape)  # So that about half of the queries find their key.
        vectors = {"q": q, "k": k, "queue": queue}
        return {name: F.normalize(rows).to(self.dtype) for name, rows in vectors.items()}

    def run(self, inputs: Tensors) -> Tensors:
        q = inputs["q"].detach().requires_grad_()
        loss, top1 = info_nce_with_top1(q, inputs["k"], inputs["queue"], self._TEMPERATURE, True)
        return {"loss": loss.detach(), "top-1": top1, "gradient": torch.autograd.grad(loss, q)[0]}

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # In float64, which no setting of the caller's turns into TF32.
        q, k, queue = (tensor.double() for tensor in inputs.values())
        q.requires_grad_()
        sums, rows = q.new_zeros(2), max(1, self._LOGITS_AT_ONCE // self.negatives)
        for some_q, some_k in zip(q.split(rows), k.split(rows), strict=True):
            scores = torch.stack(info_nce_reference(some_q, some_k, queue, self._TEMPERATURE))
            scores = scores * len(some_q) / len(q)
            scores[0].backward()
            sums += scores.detach()
        assert q.grad is not None
        return {
            "loss": Expected(sums[0], _FP32_TOLERANCE),
            "top-1": Expected(sums[1], _FP32_TOLERANCE),
            "gradient": Expected(q.grad, _TOLERANCE[self.dtype]),
        }


@dataclass(frozen=True, kw_only=True)
class SgdCase(Case):
    kernel = "sgd"
    _COUNT = 64 * 125  # Aligned as an encoder's weights are, and no whole number of blocks.
    _RULE = SgdRule(momentum=0.9, weight_decay=0.1, key_momentum=0.75)

    dtype: torch.dtype
    has_key_encoder: bool
    finite: bool

    def make_inputs(self, noise: Noise) -> Tensors:
        names = ["weights", "grad", "velocity", *(["key_weights"] if self.has_key_encoder else [])]
        inputs = {name: noise(self._COUNT) for name in names}
        if self.dtype != torch.float32:
            inputs["weights_copy"] = inputs["weights"].to(self.dtype)
            if self.has_key_encoder:
                inputs["key_copy"] = inputs["key_weights"].to(self.dtype)
        return inputs

    def _step(self, inputs: Tensors, in_triton: bool) -> Tensors:
        state = {name: tensor.clone() for name, tensor in inputs.items()}
        weights = state["weights"]
        update_ = sgd_step_ if in_triton else sgd_reference_
        update_(
            SgdBuffers._make(state.get(name) for name in SgdBuffers._fields),
            self._RULE,
            lr=weights.new_full((), 0.5),
            loss_scale=weights.new_full((), 2.0),
            finite=weights.new_full((), self.finite, dtype=torch.bool),
        )
        return state

    def run(self, inputs: Tensors) -> Tensors:
        return self._step(inputs, in_triton=True)

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        state = self._step(inputs, in_triton=False)
        return {name: Expected(tensor, _TOLERANCE[tensor.dtype]) for name, tensor in state.items()}


@dataclass(frozen=True)
class EmaCase(Case):
    kernel = "ema"

    def make_inputs(self, noise: Noise) -> Tensors:
        return {"key": noise(9000), "query": noise(9000)}

    def run(self, inputs: Tensors) -> Tensors:
        key = inputs["key"].clone()
        ema_update_([key], [inputs["query"]], 0.75)
        return {"key": key}

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        return {"key": Expected(0.75 * inputs["key"] + 0.25 * inputs["query"], _FP32_TOLERANCE)}


@dataclass(frozen=True)
class ColorCase(Case):
    kernel = "color"
    _TOLERANCE = 4e-3  # Half a level in 255, at a mid grey.

    size: int

    def make_inputs(self, noise: Noise) -> Tensors:
        ops = [ColorOp.HUE, ColorOp.BRIGHTNESS, ColorOp.CONTRAST, ColorOp.SATURATION, ColorOp.NONE]
        programs = [[*ops, 0.1, 1.2, 0.6, 1.2, 0, sigma] for sigma in (0.0, 0.8, 2.0)]
        return {
            "images": noise.pixels(len(programs), self.size, self.size, 3),
            "programs": torch.tensor(programs, device=noise.device),
        }

    def run(self, inputs: Tensors) -> Tensors:
        return _by_view(apply_color(inputs["images"], inputs["programs"], in_triton=True))

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # On the host, where the blur's convolution cannot be TF32.
        views = color_reference(inputs["images"].cpu(), inputs["programs"].cpu())
        return {name: Expected(view, self._TOLERANCE) for name, view in _by_view(views).items()}


@dataclass(frozen=True)
class CropCase(Case):
    kernel = "crop"
    _TOLERANCE = 1e-2  # torch rounds to uint8 between its two passes.

    size: int

    def make_inputs(self, noise: Noise) -> Tensors:
        side = 2 * self.size + 3
        interleaved, planar = (1, 3 * side, 3), (side * side, side, 1)
        shrunk_and_flipped = (3 * side + 3, *interleaved, side - 2, side - 5, 1)
        enlarged = (side + 5, *planar, self.size // 2, self.size - 3, 0)
        windows = torch.tensor([shrunk_and_flipped, enlarged], device=noise.device)
        return {"pixels": noise.pixels(3 * side * side), "windows": windows}

    def run(self, inputs: Tensors) -> Tensors:
        return _by_view(crop_and_resize(inputs["pixels"], inputs["windows"], self.size, True))

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        views = crop_reference(inputs["pixels"].cpu(), inputs["windows"].cpu(), self.size)
        return {name: Expected(view, self._TOLERANCE) for name, view in _by_view(views).items()}


def _by_view(views: Tensor) -> Tensors:
    return {f"view {number}": view for number, view in enumerate(views)}


def norm(values: Tensor) -> Tensor:
    """Summed in fp32 at least, with no wide copy of a 16-bit tensor."""
    wide = torch.promote_types(values.dtype, torch.float32)
    length: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return length
