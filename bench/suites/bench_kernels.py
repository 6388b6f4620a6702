"""Benchmarks of our kernels against stock PyTorch baselines.

They cover the momentum update, the InfoNCE loss, a BatchNorm block and the optimizers.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.bench.suites import baselines
from mocofast.bench.suites.meter import CONTENDERS, Case, Meter, Passes, at_sizes
from mocofast.bench.timing import Work, as_graph, seconds_per_call
from mocofast.engine.config import Config
from mocofast.engine.optim.updates import MOMENTS, make_update
from mocofast.kernels import ema_update_, queue_info_nce
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.info_nce import MAX_DIM
from mocofast.kernels.optim.buffers import Buffers, Scalars
from mocofast.kernels.optim.rows import ROW

each_contender = pytest.mark.parametrize("contender", CONTENDERS)
_MATRIX = torch.Size([256, 1024])


@cache
def _shapes_of(arch: str) -> list[torch.Size]:
    with torch.device("meta"):
        encoder = baselines.stock_encoder(Config().override({"model.arch": arch}))
    return [parameter.shape for parameter in encoder.parameters()]


def _model(meter: Meter) -> tuple[str, list[torch.Size], int]:
    """Return a label, the parameter shapes and the parameter count of the model to benchmark.

    By default the model is a ResNet. If `params` is swept, it has that many parameters, in equal
    matrices followed by one vector for the remainder.
    """
    if count := meter.sizes["params"]:
        matrices, rest = divmod(count, _MATRIX.numel())
        return f"params={count}", [_MATRIX] * matrices + [torch.Size([rest])] * (rest > 0), count
    arch = "resnet18" if meter.quick else "resnet50"
    return arch, _shapes_of(arch), sum(shape.numel() for shape in _shapes_of(arch))


@each_contender
@at_sizes("params", gpu=[()])
def bench_momentum_update(meter: Meter, contender: str) -> None:
    arch, shapes, count = _model(meter)
    updates: dict[str, Callable[..., None]] = {
        "ours": ema_update_,
        "tuned": baselines.foreach_momentum_update,
        "eager": baselines.foreach_momentum_update,
        "paper": baselines.loop_momentum_update,
    }

    def build() -> Work:
        keys, queries = ([torch.rand(s, device=meter.device) for s in shapes] for _ in range(2))
        return partial(updates[contender], keys, queries, 0.999)

    meter.kernel(Case("momentum update", arch, 12 * count), contender, build)


def _our_update(meter: Meter, name: str, with_key: bool) -> Work:
    """Return a function that runs one step of our optimizer `name` on random buffers.

    `with_key` includes the fused momentum update of the key encoder.
    """
    shapes = _model(meter)[1]
    length = sum(math.ceil(shape.numel() / ROW) * ROW for shape in shapes)
    weights, grad, key, *moments = torch.rand(3 + len(MOMENTS[name]), length, device=meter.device)
    mixed = meter.dtype != torch.float32
    copy, key_copy = (t.to(meter.dtype) if mixed else None for t in (weights, key))
    buffers = Buffers(weights, grad, copy, key, key_copy)
    if not with_key:
        buffers = buffers._replace(key_weights=None, key_copy=None)
    config, runtime = Config().override({"optim.name": name}).optim, meter.runtime
    if "sgd" in runtime.kernels:
        runtime = replace(runtime, kernels=runtime.kernels | {name})
    steps = torch.tensor(1, device=meter.device)
    update = make_update(
        config, runtime, buffers=buffers, moments=moments, steps=steps, shapes=shapes
    )
    lr, key_rate, scale = torch.tensor([0.03, 0.001, 1.0], device=meter.device)
    return partial(update, Scalars(lr, key_rate, scale, finite=steps.bool()))


@at_sizes("params", gpu=[()])
def bench_momentum_update_in_training(meter: Meter) -> None:
    """Measure the time that the momentum update adds when it is fused into the SGD step."""
    arch, _, _ = _model(meter)
    calls, device = meter.size(gpu=20, cpu=3, quick=1), meter.device
    with (
        as_graph(_our_update(meter, "sgd", with_key=True), device) as both,
        as_graph(_our_update(meter, "sgd", with_key=False), device) as sgd_alone,
    ):
        added = [
            seconds_per_call(both, calls) - seconds_per_call(sgd_alone, calls)
            for _ in range(meter.size(gpu=25, cpu=9, quick=3))
        ]
    meter.record(Case("momentum update", arch), "ours, as a part of the optimizer", added)


@each_contender
@at_sizes(
    "N K C dtype",
    gpu=[(256, 65536, 128), (32, 65536, 128), (256, 4096, 128), (32, 4096, 128)],
    quick=[(256, 4096, 128), (32, 4096, 128)],
)
def bench_loss(meter: Meter, contender: str) -> None:
    queries, negatives, dim = (meter.sizes[key] for key in "NKC")
    if dim > MAX_DIM:
        pytest.skip(f"our loss takes a C of at most {MAX_DIM}")
    dtype = torch.float32 if contender == "paper" else meter.dtype
    loss: Callable[..., Tensor] = queue_info_nce if contender == "ours" else baselines.queue_loss
    if contender == "tuned":
        loss = meter.compile(baselines.concatenation_free_loss)

    def build() -> Work:
        q, k, queue = (
            F.normalize(torch.randn(rows, dim, device=meter.device)).to(dtype)
            for rows in (queries, queries, negatives)
        )
        return Passes(partial(loss, q, k, queue, 0.2), [q.requires_grad_()])

    size, flops = negatives * dim * meter.dtype.itemsize, 4 * queries * negatives * dim
    meter.kernel(Case("loss", f"N={queries} K={negatives}", size, flops), contender, build)


@pytest.mark.parametrize(
    "contender", [*CONTENDERS, "tuned, whole-batch BN", "eager, whole-batch BN"]
)
@at_sizes(
    "N C H dtype",
    gpu=[(256, 256, 56), (256, 2048, 7), (32, 256, 56)],
    cpu=[(64, 256, 56), (64, 2048, 7)],
    quick=[(64, 256, 7), (64, 2048, 7)],
)
def bench_batch_norm(meter: Meter, contender: str) -> None:
    """Time the forward and backward pass of BatchNorm, the shortcut's addition and ReLU."""
    batch, channels, side = (meter.sizes[key] for key in "NCH")
    paper, group = contender == "paper", baselines.group_size(batch)
    groups = 1 if "whole" in contender else batch // group
    norm = baselines.norm_for(contender, channels, groups).to(meter.device)

    def stock(x: Tensor, shortcut: Tensor) -> Tensor:
        return F.relu_(norm(x).add_(shortcut))

    def ours(x: Tensor, shortcut: Tensor) -> Tensor:
        branch, in_triton = Branch(x, norm.weight, norm.bias), "batch_norm" in meter.runtime.kernels
        activation, _ = batch_norm_relu(
            branch, group, shortcut, in_triton=in_triton, in_cpp=meter.runtime.cpp_batch_norm
        )
        return activation.main

    block = ours if contender == "ours" else meter.compile(stock) if "tuned" in contender else stock

    def build() -> Work:
        x, shortcut, grad = (
            torch.randn(batch, channels, side, side, device=meter.device) for _ in range(3)
        )
        if not paper:
            x, shortcut, grad = (
                t.to(meter.dtype, memory_format=torch.channels_last) for t in (x, shortcut, grad)
            )
        inputs = x.requires_grad_(), shortcut.requires_grad_(), norm.weight, norm.bias
        return Passes(partial(block, x, shortcut), inputs, [grad])

    # The forward pass reads x twice and the shortcut once, and writes y. The backward pass reads x
    # and the gradient twice each, and writes two gradients.
    size = 10 * batch * channels * side * side * meter.dtype.itemsize
    meter.kernel(Case("BN block", f"{batch}x{channels}x{side}x{side}", size), contender, build)


@each_contender
@pytest.mark.parametrize("name", MOMENTS)
@at_sizes("params dtype", gpu=[()])
def bench_optimizer(meter: Meter, contender: str, name: str) -> None:
    """Time one optimizer step together with the key encoder's momentum update.

    In mixed precision, the time also includes writing both encoders' 16-bit weights.
    """
    arch, shapes, count = _model(meter)
    mixed, device = meter.dtype != torch.float32, meter.device

    def stock() -> Work:
        tuned = contender != "paper"
        queries, keys = ([torch.rand(s, device=device) for s in shapes] for _ in range(2))
        copies = [t.to(meter.dtype) for t in queries + keys] if tuned and mixed else []
        for parameter in queries:
            parameter.grad = torch.rand_like(parameter)
        step = baselines.stock_optimizer(name, queries, tuned)
        follow = baselines.foreach_momentum_update if tuned else baselines.loop_momentum_update

        def work() -> None:
            step()
            follow(keys, queries, 0.999)
            if copies:
                torch._foreach_copy_(copies, queries + keys)

        return work

    # AdamW has a second moment, and LARS and Muon pass over the buffers twice.
    least_bytes = ((32 if mixed else 28) + (0 if name == "sgd" else 8)) * count
    case = Case(
        "optimizer", arch if name == "sgd" else f"{arch}, {name}", least_bytes, variant=name
    )
    ours = partial(_our_update, meter, name, with_key=True)
    meter.kernel(case, contender, ours if contender == "ours" else stock)
