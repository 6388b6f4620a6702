"""Benchmarks of the fold: our fused form of the end of a ResNet bottleneck block.

At each ResNet stage's shape, it is compared with our unfolded kernels and with stock PyTorch.
"""

from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.bench.suites.baselines import group_size, norm_for
from mocofast.bench.suites.meter import Case, Meter, Passes, at_sizes
from mocofast.bench.timing import Work
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.fold.layer import ConvBranch, folded_block_end

# A block takes conv3's input, conv3's weight, the shortcut and the next conv1's weight. It returns
# its own output and the activation after the next conv1.
Block = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def make_block(
    meter: Meter, contender: str, norm: torch.nn.BatchNorm2d, next_norm: torch.nn.BatchNorm2d
) -> Block:
    """Return the contender's implementation of a bottleneck block's end and the next one's start.

    It computes conv3, BatchNorm, the shortcut's addition and ReLU, and then the next block's conv1,
    BatchNorm and ReLU.
    """
    kernels = meter.runtime.kernels

    def our_norm(
        x: Tensor, of: torch.nn.BatchNorm2d, add: Tensor | None = None, sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        branch, in_triton = Branch(x, of.weight, of.bias), "batch_norm" in kernels
        in_cpp = meter.runtime.cpp_batch_norm
        return batch_norm_relu(
            branch, group_size(len(x)), add, in_triton=in_triton, in_cpp=in_cpp, known_sums=sums
        )[0]

    def folded(a: Tensor, w: Tensor, skip: Tensor, next_w: Tensor) -> tuple[Tensor, Tensor]:
        branch = ConvBranch(a, w, norm.weight, norm.bias)
        found = folded_block_end(
            branch, group_size(len(a)), skip, next_w, in_triton="fold" in kernels
        )
        assert found.following is not None
        return found.y, our_norm(found.following, next_norm, sums=found.following_sums)[0]

    def unfolded(a: Tensor, w: Tensor, skip: Tensor, next_w: Tensor) -> tuple[Tensor, Tensor]:
        y, skip = our_norm(F.conv2d(a, w), norm, add=skip)
        return skip, our_norm(F.conv2d(y, next_w), next_norm)[0]

    def stock(a: Tensor, w: Tensor, skip: Tensor, next_w: Tensor) -> tuple[Tensor, Tensor]:
        y = F.relu(norm(F.conv2d(a, w)) + skip)
        return y, F.relu(next_norm(F.conv2d(y, next_w)))

    if contender == "tuned":
        return meter.compile(stock)
    return {"ours": folded, "unfolded": unfolded}.get(contender, stock)


@pytest.mark.parametrize(
    "contender", ["ours", "unfolded", "tuned", "eager", "eager, whole-batch BN"]
)
@at_sizes(
    "N stage H dtype",
    gpu=[(batch, stage) for batch in (256, 32) for stage in (1, 2, 3, 4)],
    cpu=[(32, stage) for stage in (1, 2, 3, 4)],
    quick=[(32, 1, 7)],
)
def bench_folded_block(meter: Meter, contender: str) -> None:
    """Time the forward and backward pass of a bottleneck block's end and the next one's start."""
    batch, stage = meter.sizes["N"], meter.sizes["stage"]
    narrow, wide, side = 32 << stage, 128 << stage, meter.sizes["H"] or 112 >> stage
    groups = batch // group_size(batch)
    if "whole" in contender:
        if groups == 1:
            pytest.skip("one group is whole-batch BN")
        groups = 1
    norms = [norm_for(contender, channels, groups).to(meter.device) for channels in (wide, narrow)]
    block = make_block(meter, contender, *norms)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, device=meter.device)
        return values.to(meter.dtype, memory_format=torch.channels_last)

    def build() -> Work:
        a, skip, *grads = (random(batch, c, side, side) for c in (narrow, wide, wide, narrow))
        w, next_w = random(wide, narrow, 1, 1) / 16, random(narrow, wide, 1, 1) / 16
        inputs = [tensor.requires_grad_() for tensor in (a, w, skip, next_w)]
        leaves = [*inputs, *(parameter for norm in norms for parameter in norm.parameters())]
        return Passes(lambda: block(*inputs), leaves, grads)

    # For the roofline, each of the four activations and their gradients is read or written once,
    # and six matrix products are needed.
    rows = batch * side * side
    size, flops = 4 * rows * (wide + narrow) * meter.dtype.itemsize, 12 * rows * wide * narrow
    name = f"stage {stage}, {batch}x{wide}x{side}x{side}"
    meter.kernel(Case("folded block", name, size, flops), contender, build)
