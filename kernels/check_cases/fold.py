"""The start-up check case for a bottleneck's end with BatchNorm folded into the convolution.

The kernels' results are compared with a separate convolution and BatchNorm in float64.
"""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON
from mocofast.kernels.check_cases.case import (
    FP32_TOLERANCE,
    TOLERANCE,
    Case,
    Noise,
    untuned_convolutions,
)
from mocofast.kernels.comparison import Expected, Tensors, norm
from mocofast.kernels.fold.layer import ConvBranch, folded_block_end


@dataclass(frozen=True, kw_only=True)
class FoldCase(Case):
    kernel = "fold"

    shape: tuple[int, ...]  # The shape of the input to the block's last convolution.
    width: int  # The number of channels in the block's output.
    shortcut_shape: tuple[int, ...]
    projection_stride: int | None
    next_width: int | None
    dtype: torch.dtype
    group_size: int
    training: bool
    halve: bool = False

    def make_inputs(self, noise: Noise) -> Tensors:
        def weight(outputs: int, inputs: int) -> Tensor:
            # The columns are reversed because the noise repeats, so a weight's row could otherwise
            # equal one of the input's rows.
            return (noise(outputs, inputs, 1, 1).flip(1) / math.sqrt(inputs)).to(self.dtype)

        def branch(prefix: str, shape: tuple[int, ...]) -> Tensors:
            sign = torch.where(noise(self.width) < -1, -1, 1)
            return {
                f"{prefix}input": noise.activation(shape, self.group_size, self.dtype),
                f"{prefix}weight": weight(self.width, shape[1]),
                f"{prefix}scale": sign * (1 + 0.5 * noise(self.width).tanh()),
                f"{prefix}shift": 0.5 * noise(self.width),
            }

        inputs = branch("", self.shape)
        if self.projection_stride:
            inputs |= branch("shortcut ", self.shortcut_shape)
        else:
            inputs["shortcut input"] = noise.activation(
                self.shortcut_shape, self.group_size, self.dtype
            )
        widths = [self.width]
        if self.next_width:
            inputs["next weight"] = weight(self.next_width, self.width)
            widths.append(self.next_width)
        if self.training:
            inputs |= {f"grad {n}": self._grad(noise, inputs, w) for n, w in enumerate(widths)}
            inputs["grad 0"] = self._halved(inputs["grad 0"])
        return inputs

    def _halved(self, y: Tensor) -> Tensor:
        return y[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last) if self.halve else y

    def _grad(self, noise: Noise, inputs: Tensors, channels: int) -> Tensor:
        """Return a random gradient for an output with `channels` channels, built to expose errors.

        It has a non-zero mean, which the ReLU's mask turns into a correlation with BatchNorm's
        output. So both correction terms of BatchNorm's backward pass matter.
        """
        samples, _, height, width = self.shape
        grad = noise.activation((samples, channels, height, width), self.group_size, self.dtype)
        # The gradient is correlated with the inputs. Otherwise a weight's gradient would be only
        # what is left of sums that cancel, and would magnify their rounding a hundredfold.
        followed = [inputs["input"]]
        if stride := self.projection_stride:
            followed.append(inputs["shortcut input"][:, :, ::stride, ::stride])
        for x in followed:
            grad[:, : x.shape[1]].add_(x[:, :channels], alpha=0.5)
        # A sum that skipped its last tile would be off by less than a 16-bit result's rounding. So
        # each BN group's last pixel is given as large a norm as all its other pixels together.
        last_pixels = grad[self.group_size - 1 :: self.group_size, :, -1, -1]
        last_pixels.mul_(math.sqrt(self.group_size * height * width))
        return grad.div_(math.sqrt(samples * height * width))  # The gradient's sums must fit fp16.

    def _leaves_and_grads(self, inputs: Tensors) -> tuple[Tensors, list[Tensor]]:
        grads = {name: tensor for name, tensor in inputs.items() if name.startswith("grad")}
        leaves = {name: tensor.detach() for name, tensor in inputs.items() if name not in grads}
        return {n: t.requires_grad_(self.training) for n, t in leaves.items()}, [*grads.values()]

    def run(self, inputs: Tensors) -> Tensors:
        leaves, grads = self._leaves_and_grads(inputs)

        def branch(prefix: str, stride: int) -> ConvBranch:
            x, weight, scale, shift = (
                leaves[prefix + name] for name in ("input", "weight", "scale", "shift")
            )
            return ConvBranch(x, weight, scale, shift, stride)

        stride = self.projection_stride
        shortcut = branch("shortcut ", stride) if stride else leaves["shortcut input"]
        with torch.set_grad_enabled(self.training):
            found = folded_block_end(
                branch("", 1), self.group_size, shortcut, leaves.get("next weight"),
                in_triton=True, halve=self.halve,
            )  # fmt: skip
        results, outputs = [found.y], {"output": found.y.detach()}
        # With `halve`, the whole output exists only as a tensor saved for the backward pass.
        if self.halve and self.training:
            outputs["whole output"] = cast(Any, found.y.grad_fn).saved_tensors[1].detach()
        if found.following is not None and found.following_sums is not None:
            results.append(found.following)
            outputs["next output"] = found.following.detach()
            outputs["next sums"] = found.following_sums.sum(1)
        for prefix, pairs in zip(("", "shortcut "), found.moments, strict=False):
            outputs[f"{prefix}mean"], outputs[f"{prefix}variance"] = pairs.unbind(1)
        if grads:
            with untuned_convolutions():
                gradients = torch.autograd.grad(results, list(leaves.values()), grads)
            outputs |= {f"{name}'s gradient": g for name, g in zip(leaves, gradients, strict=True)}
        return outputs

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # The reference takes one BN group at a time, or its float64 copies would need more memory
        # than a training step does.
        groups = []
        for start in range(0, self.shape[0], self.group_size):
            rows = slice(start, start + self.group_size)
            group = {
                name: (
                    tensor[rows] if name.endswith("input") or "grad" in name else tensor
                ).double()
                for name, tensor in inputs.items()
            }
            of_kernel = {name: t[rows] for name, t in outputs.items() if name.endswith("output")}
            groups.append(self._expect_of_group(group, of_kernel))

        expected, tolerance = {}, TOLERANCE[self.dtype]
        # With few pixels in a BN group, BatchNorm cancels nearly all of a gradient, so the norm
        # that the error is measured against has a floor.
        least = 0.1 * norm(inputs["grad 0"]) if self.training else 0.0
        for name in groups[0]:
            parts = [group[name] for group in groups]
            if name.endswith(("mean", "variance", "sums")):
                expected[name] = Expected(torch.stack(parts), FP32_TOLERANCE)
            elif name.endswith("output"):
                expected[name] = Expected(torch.cat(parts), tolerance)
            elif name.endswith("shift's gradient"):  # This is summed before any rounding.
                expected[name] = Expected(torch.stack(parts).sum(0), FP32_TOLERANCE, least)
            else:
                whole = torch.cat(parts) if "input" in name else torch.stack(parts).sum(0)
                # cuDNN computes the next weight's gradient, so two runs need not give the same
                # bits.
                is_ours = name != "next weight's gradient"
                expected[name] = Expected(whole, tolerance, least, repeats=is_ours)
        return expected

    def _expect_of_group(self, inputs: Tensors, of_kernel: Tensors) -> Tensors:
        leaves, grads = self._leaves_and_grads(inputs)
        results = {}

        def convolve(x: Tensor, weight: Tensor) -> Tensor:
            return torch.einsum("nkhw,ck->nchw", x, weight.flatten(1))

        def normalized(prefix: str, stride: int) -> Tensor:
            x = convolve(
                leaves[f"{prefix}input"][:, :, ::stride, ::stride], leaves[f"{prefix}weight"]
            )
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
            results[f"{prefix}mean"] = mean.detach().flatten()
            results[f"{prefix}variance"] = x.detach().var((0, 2, 3))
            scale, shift = (leaves[prefix + name][:, None, None] for name in ("scale", "shift"))
            return (x - mean) * (variance + EPSILON).rsqrt() * scale + shift

        stride = self.projection_stride
        shortcut = normalized("shortcut ", stride) if stride else leaves["shortcut input"]
        total = normalized("", 1) + shortcut
        y = total.relu()
        results["output"] = self._halved(y.detach()).to(self.dtype)
        if self.halve and self.training:
            results["whole output"] = y.detach().to(self.dtype)
        if self.training:
            # For a value within rounding of zero, either side of the ReLU is right. So the
            # reference uses the kernel's own mask.
            y = total * (of_kernel["whole output" if self.halve else "output"] > 0)
        outputs = [self._halved(y)]
        if self.next_width:
            outputs.append(convolve(y, leaves["next weight"]))
            results["next output"] = outputs[1].detach().to(self.dtype)
            stored = of_kernel["next output"].double()
            results["next sums"] = torch.stack([t.sum((0, 2, 3)) for t in (stored, stored**2)])
        if grads:
            gradients = torch.autograd.grad(outputs, list(leaves.values()), grads)
            for name, grad in zip(leaves, gradients, strict=True):
                results[f"{name}'s gradient"] = grad.to(self.dtype) if "input" in name else grad
        return results
