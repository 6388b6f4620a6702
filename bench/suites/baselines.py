"""Stock PyTorch versions of the MoCo v2 step and its parts, as baselines for the benchmarks.

There are three baselines:
paper: eager fp32 NCHW.
eager: channels-last, autocast, fused SGD and a `_foreach` momentum update.
tuned: the eager baseline under `torch.compile`. The caller captures it as one CUDA graph.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from mocofast.engine.config import Config
from mocofast.engine.runtime.hardware import Hardware
from mocofast.engine.runtime.plan import Runtime


def queue_loss(q: Tensor, k: Tensor, queue: Tensor, temperature: float) -> Tensor:
    logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], dim=1).float() / temperature
    return F.cross_entropy(logits, logits.new_zeros(len(q), dtype=torch.int64))


def concatenation_free_loss(q: Tensor, k: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Return the InfoNCE loss against the queue, without concatenating the logits.

    The value equals that of `queue_loss`, but this form suits `torch.compile` better.
    """
    positive = (q * k).float().sum(1) / temperature
    negatives = ((q @ queue.T).float() / temperature).logsumexp(1)
    return (torch.logaddexp(positive, negatives) - positive).mean()


@torch.no_grad()
def loop_momentum_update(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    for key, query in zip(keys, queries, strict=True):
        key.data = momentum * key + (1 - momentum) * query


@torch.no_grad()
def foreach_momentum_update(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    torch._foreach_lerp_(keys, queries, 1 - momentum)


def stock_optimizer(name: str, parameters: list[Tensor], tuned: bool) -> Callable[[], object]:
    """Return a function that takes one step of a stock torch optimizer, fused if `tuned`.

    `name` is "sgd", "adamw", "muon" or "lars". torch has no LARS, so that one is built from torch's
    multi-tensor operations.
    """
    fused = tuned or None
    if name == "adamw":
        capturable = tuned and parameters[0].is_cuda
        adamw = torch.optim.AdamW(
            parameters, 0.03, weight_decay=1e-4, fused=fused, capturable=capturable
        )
        return adamw.step
    if name == "muon":
        has_bf16 = Hardware.of(parameters[0].device).has_fast_bf16
        return (_stock_muon if has_bf16 else _muon_in_fp32)(parameters, fused)
    sgd = torch.optim.SGD(
        parameters, 0.03, 0.9, weight_decay=1e-4 if name == "sgd" else 0, fused=fused
    )
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]

    def lars() -> None:
        for batch in [matrices] if tuned else [[matrix] for matrix in matrices]:
            grads = [parameter.grad for parameter in batch if parameter.grad is not None]
            torch._foreach_add_(grads, batch, alpha=1e-4)
            weight_norms, norms = (
                torch.stack(torch._foreach_norm(each)) for each in (batch, grads)
            )
            factors = torch.where(weight_norms * norms > 0, 0.001 * weight_norms / norms, 1)
            torch._foreach_mul_(grads, factors.unbind())
        sgd.step()

    return sgd.step if name == "sgd" else lars


def _stock_muon(parameters: list[Tensor], fused: bool | None) -> Callable[[], object]:
    """Return a function that steps torch's Muon on the weight matrices, and SGD on the vectors.

    torch's Muon takes only matrices, so it is given flattened views of the convolutions' weights.
    """
    matrices = []
    for parameter in parameters:
        if parameter.ndim > 1 and parameter.grad is not None:
            matrices.append(parameter.flatten(1))
            matrices[-1].grad = parameter.grad.flatten(1)
    muon = torch.optim.Muon(matrices, 0.03, weight_decay=1e-4, momentum=0.9, ns_steps=4)
    sgd = torch.optim.SGD([p for p in parameters if p.ndim == 1], 0.15, 0.9, fused=fused)
    return lambda: (muon.step(), sgd.step())


def _muon_in_fp32(parameters: list[Tensor], fused: bool | None) -> Callable[[], object]:
    """Return a function that takes a Muon step written out in fp32, with SGD on the vectors.

    It is for devices without fast bf16, which would have to emulate torch's bf16 Muon.
    """
    velocities = {p: torch.zeros_like(p.flatten(1)) for p in parameters if p.ndim > 1}
    sgd = torch.optim.SGD([p for p in parameters if p.ndim == 1], 0.15, 0.9, fused=fused)

    def step() -> None:
        for parameter, velocity in velocities.items():
            assert parameter.grad is not None
            grad, (rows, columns) = parameter.grad.flatten(1), velocity.shape
            x = grad.add(velocity.mul_(0.9).add_(grad), alpha=0.9)
            x = (x.T if rows > columns else x) / x.norm()
            for _ in range(4):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            update, rate = x.T if rows > columns else x, 0.03 * max(1, rows / columns) ** 0.5
            parameter.flatten(1).mul_(1 - 0.03 * 1e-4).sub_(update, alpha=rate)
        sgd.step()

    return step


class GroupedNorm(nn.BatchNorm2d):
    """A stock-torch BatchNorm that normalises each of `groups` parts of the batch separately.

    It uses the fastest stock form for each layout: `fold` is true for NCHW, and false for
    channels-last under `torch.compile`.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, groups: int, fold: bool) -> None:
        super().__init__(channels)
        self.groups, self.fold = groups, fold

    def forward(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return super().forward(x)
        return self._folded(x) if self.fold else self._spelled_out(x)

    def _folded(self, x: Tensor) -> Tensor:
        """Normalise all BatchNorm groups in one call, by viewing them as extra channels.

        In the NCHW layout, consecutive samples can be viewed as more channels without a copy.
        """
        stored = self.running_mean, self.running_var, self.weight, self.bias
        mean, variance, weight, bias = (values.repeat(self.groups) for values in stored)
        y = F.batch_norm(x.view(-1, len(mean), *x.shape[2:]), mean, variance, weight, bias, True)
        self.running_mean.copy_(mean.view(self.groups, -1).mean(0))
        self.running_var.copy_(variance.view(self.groups, -1).mean(0))
        # After an in-place ReLU on an ordinary view, autograd would copy whole activations.
        unfolded: Tensor = torch.ops.aten._unsafe_view(y, x.shape)
        return unfolded

    def _spelled_out(self, x: Tensor) -> Tensor:
        """Normalise a channels-last `x` with plain arithmetic that `torch.compile` can fuse."""
        rows = x.permute(0, 2, 3, 1).reshape(self.groups, -1, x.shape[1]).float()
        variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
        unbiased = variance.detach() * rows.shape[1] / (rows.shape[1] - 1)
        self.running_mean.lerp_(mean.detach().mean((0, 1)), 0.1)
        self.running_var.lerp_(unbiased.mean((0, 1)), 0.1)
        y = (rows - mean) * ((variance + self.eps).rsqrt() * self.weight) + self.bias
        return y.to(x.dtype).view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


class ChunkedNorm(nn.BatchNorm2d):
    """A BatchNorm that splits the batch into `groups` chunks and normalises each in its own call.

    Without `torch.compile`, this is the fastest stock form for channels-last tensors.
    """

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__(channels)
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        parts = list(map(super().forward, x.chunk(self.groups)))
        return torch.cat(parts)


def norm_for(contender: str, channels: int, groups: int) -> nn.BatchNorm2d:
    if contender == "eager" and groups > 1:
        return ChunkedNorm(channels, groups)
    return GroupedNorm(channels, groups, fold=contender == "paper")


def group_size(batch: int, wanted: int = 32) -> int:
    """Return the BatchNorm group size: `wanted` if it divides `batch`, or else `batch`."""
    return batch if batch % wanted else wanted


def stock_encoder(config: Config, groups: int = 1, fold: bool = True) -> nn.Module:
    norm = partial(GroupedNorm, groups=groups, fold=fold)
    model = torchvision.models.get_model(config.model.arch, norm_layer=norm)
    width = model.fc.in_features
    model.fc = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, config.moco.dim))
    encoder: nn.Module = model
    return encoder


class StockStep:
    """A MoCo v2 training step in stock PyTorch, on random images that are already normalised.

    `as_in_paper` gives the "paper" baseline. Otherwise it is the "eager" baseline, or the "tuned"
    one if `compile` is given. `groups` is the number of BatchNorm groups.
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        groups: int,
        as_in_paper: bool,
        compile: Callable[[Any], Any] | None = None,
    ) -> None:
        self._moco, self._as_in_paper, device = config.moco, as_in_paper, runtime.device
        self._runtime = Runtime(runtime.ranks) if as_in_paper else runtime
        self._loss = concatenation_free_loss if compile else queue_loss
        layout = torch.contiguous_format if as_in_paper else torch.channels_last
        self.query = stock_encoder(config, groups, fold=as_in_paper)
        self.query.to(device).to(memory_format=layout)
        self.key = deepcopy(self.query).requires_grad_(False)
        self._key_params: list[Tensor] = list(self.key.parameters())
        self._query_params: list[Tensor] = list(self.query.parameters())
        optim, dtype = config.optim, self._runtime.dtype
        self._optimizer = torch.optim.SGD(
            self._query_params,
            lr=optim.lr,
            momentum=optim.momentum,
            weight_decay=optim.weight_decay,
            fused=None if as_in_paper else True,
        )
        shape = config.train.batch_size, 3, config.data.image_size, config.data.image_size
        self.views = [torch.randn(shape).to(device, dtype, memory_format=layout) for _ in range(2)]
        self.order = torch.randperm(shape[0], device=device)
        queue = F.normalize(torch.randn(self._moco.queue_size, self._moco.dim))
        self.queue = queue.to(device, dtype)
        self._rows = torch.arange(shape[0], device=device)  # The queue's rows for the next keys.
        self._loss_and_keys = compile(self._forward) if compile else self._forward

    def _forward(self) -> tuple[Tensor, Tensor]:
        with self._runtime.autocast():
            with torch.no_grad():
                k = F.normalize(self.key(self.views[1][self.order]))[self.order.argsort()]
            q = F.normalize(self.query(self.views[0]))
            return self._loss(q, k, self.queue, self._moco.temperature), k

    def __call__(self) -> Tensor:
        loss, k = self._loss_and_keys()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        update = loop_momentum_update if self._as_in_paper else foreach_momentum_update
        update(self._key_params, self._query_params, self._moco.momentum)
        self.queue.index_copy_(0, self._rows, k.to(self.queue.dtype))
        self._rows.add_(len(k)).remainder_(len(self.queue))
        detached: Tensor = loss.detach()
        return detached
