"""Summing gradients over the ranks, in buckets that travel while the backward pass goes on."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import proxy

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.optim.flat_encoder import FlatEncoder
from mocofast.errors import TrainingError

_BUCKET_ELEMENTS = 4 << 20


@dataclass
class _Bucket:
    start: int
    end: int | None = None
    pairs: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)  # parameter, flat view
    arrived: int = 0  # The gradients that the current backward pass has delivered.


class GradientSum:
    """One fp32 buffer: the gradients in the weights' layout, then `extra` numbers to average."""

    def __init__(self, encoder: FlatEncoder, extra: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names = dict(zip(encoder.parameters, (s.name for s in encoder.slots), strict=True))
        self.buffer = encoder.weights.new_zeros(len(encoder.weights) + extra)
        self.grad, self._extra = self.buffer.split([len(encoder.weights), extra])
        self._in_flight: list[Any] = []

        buckets = [_Bucket(0)]
        for slot, parameter in zip(encoder.slots, encoder.parameters, strict=True):
            if slot.start - buckets[-1].start >= _BUCKET_ELEMENTS and not slot.is_norm:
                buckets[-1].end = slot.start
                buckets.append(_Bucket(slot.start))
            buckets[-1].pairs.append((parameter, slot.view(self.grad)))
        # The last bucket ends with the extra numbers, so it waits for `finish`.
        *self._early, self._last = buckets
        for bucket in self._early:
            # Weak references, or the hooks would keep every buffer alive after the run.
            hook = partial(GradientSum._arrive, proxy(self), proxy(bucket))
            for parameter, _ in bucket.pairs:
                parameter.register_post_accumulate_grad_hook(hook)

    def _arrive(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.arrived += 1
        if bucket.arrived == len(bucket.pairs):
            self._send(bucket)

    def _send(self, bucket: _Bucket) -> None:
        # A multi-tensor copy is one launch only if its sources share a dtype.
        for dtype in {parameter.dtype for parameter, _ in bucket.pairs}:
            views = [view for parameter, view in bucket.pairs if parameter.dtype == dtype]
            grads = [p.grad for p, _ in bucket.pairs if p.dtype == dtype and p.grad is not None]
            torch._foreach_copy_(views, grads)
        for parameter, _ in bucket.pairs:
            parameter.grad = None
        if self._ranks.connected:
            span = self.buffer[bucket.start : bucket.end]
            self._in_flight.append(dist.all_reduce(span, async_op=True))

    def finish(self, extras: list[Tensor]) -> tuple[Tensor, ...]:
        """After `backward()`: complete the sum, and return the ranks' mean of each extra vector."""
        self._require_every_gradient()
        for bucket in self._early:
            bucket.arrived = 0
        torch.cat(extras, out=self._extra).div_(self._ranks.size)
        self._send(self._last)
        while self._in_flight:
            self._in_flight.pop().wait()  # On a GPU the stream waits, not the host.
        return tuple(self._extra.split([len(extra) for extra in extras]))

    def _require_every_gradient(self) -> None:
        """One missing gradient would hold back its whole bucket, and no one would notice."""
        unsent = [bucket for bucket in self._early if bucket.arrived < len(bucket.pairs)]
        missing = [
            self._names[parameter]
            for bucket in (*unsent, self._last)
            for parameter, _ in bucket.pairs
            if parameter.grad is None
        ]
        if missing:
            raise TrainingError(
                f"{len(missing)} of the encoder's parameters got no gradient, such as "
                f"{missing[0]}. None of them may be frozen or unused."
            )
