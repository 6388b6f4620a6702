"""The end of a bottleneck three ways: folded, unfolded, and spelled out in float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.fold.layer import ConvBranch, folded_block_end


class Block(NamedTuple):
    """`leaves` has a, w, gamma, beta; x, with xw, xgamma, xbeta for a projection; maybe next_w."""

    leaves: dict
    grads: list  # Of y, and of the next convolution's output.
    group_size: int
    stride: int = 1

    def to(self, dtype, device="cpu"):
        def convert(tensor):
            if tensor.ndim == 1:
                return tensor.to(device, torch.promote_types(dtype, torch.float32))
            return tensor.to(device, dtype, memory_format=torch.channels_last)

        leaves = {name: convert(t.detach()).requires_grad_() for name, t in self.leaves.items()}
        return self._replace(leaves=leaves, grads=[convert(grad) for grad in self.grads])

    def branches(self):
        t = self.leaves
        main = ConvBranch(t["a"], t["w"], t["gamma"], t["beta"])
        if "xw" not in t:
            return main, t["x"]
        return main, ConvBranch(t["x"], t["xw"], t["xgamma"], t["xbeta"], self.stride)

    def results(self, outputs, moments):
        named = dict(zip(("y", "following"), outputs, strict=False))
        for prefix, pairs in zip(("", "x"), moments, strict=False):
            named[f"{prefix}mean"], named[f"{prefix}variance"] = pairs.unbind(1)
        grads = torch.autograd.grad(outputs, list(self.leaves.values()), self.grads)
        named |= {f"d{name}": grad for name, grad in zip(self.leaves, grads, strict=True)}
        return {name: tensor.detach().cpu().double() for name, tensor in named.items()}


def folded(block, in_triton, **options):
    main, shortcut = block.branches()
    next_weight = block.leaves.get("next_w")
    found = folded_block_end(
        main, block.group_size, shortcut, next_weight, in_triton=in_triton, **options
    )
    return block.results([found.y, found.following][: len(block.grads)], found.moments)


def unfolded(block, in_triton):
    def convolved(branch):
        if not isinstance(branch, ConvBranch):
            return branch
        return Branch(F.conv2d(branch.x, branch.weight, stride=branch.stride), *branch[2:4])

    main, shortcut = map(convolved, block.branches())
    y, moments = batch_norm_relu(main, block.group_size, shortcut, in_triton=in_triton)
    following = [F.conv2d(y.main, block.leaves["next_w"])] if "next_w" in block.leaves else []
    return block.results([y.skip, *following], moments)


def exact(block, gate=None):
    """With a `gate`, the gradients go back through that in place of the ReLU's own."""
    block, moments = block.to(torch.float64), []

    def normalized(branch):
        if not isinstance(branch, ConvBranch):
            return branch
        groups = F.conv2d(branch.x, branch.weight, stride=branch.stride)
        groups = groups.unflatten(0, (-1, block.group_size))
        variance, mean = torch.var_mean(groups, (1, 3, 4), correction=0, keepdim=True)
        moments.append(torch.stack([groups.mean((1, 3, 4)), groups.var((1, 3, 4))], dim=1))
        y = ((groups - mean) / (variance + 1e-5).sqrt()).flatten(0, 1)
        return y * branch.gamma[:, None, None] + branch.beta[:, None, None]

    total = sum(map(normalized, block.branches()))
    y = total.relu()
    if gate is not None:
        y = y.detach() + (total - total.detach()) * gate
    following = [F.conv2d(y, block.leaves["next_w"])] if "next_w" in block.leaves else []
    return block.results([y, *following], moments)


def errors(results, block):
    """Against float64 behind the same gate. A tie at the ReLU would drown all other errors."""
    wanted = exact(block, gate=results["y"] > 0)
    return {name: ((results[name] - t).norm() / t.norm()).item() for name, t in wanted.items()}


def random_block(shape, width, group_size, projected=None, stride=1, following=None):
    samples, channels, height, side = shape

    def branch(prefix, inputs):
        weight = torch.randn(width, inputs, 1, 1) / inputs**0.5
        return {f"{prefix}w": weight} | {prefix + n: torch.randn(width) for n in ("gamma", "beta")}

    leaves = {"a": torch.randn(shape).relu(), **branch("", channels)}
    size = (height - 1) * stride + 1, side * stride  # One odd side, and one even.
    leaves["x"] = torch.randn(samples, projected or width, *size).relu()
    if projected:
        leaves |= branch("x", projected)
    grads = [0.3 + torch.randn(samples, width, height, side)]
    if following:
        leaves["next_w"] = torch.randn(following, width, 1, 1) / width**0.5
        grads.append(torch.randn(samples, following, height, side))
    return Block(leaves, grads, group_size, stride)
