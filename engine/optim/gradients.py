"""Summing gradients over the ranks, in buckets that travel while the backward pass goes on."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import proxy

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mocofast.base.errors import TrainingError
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.flat_encoder import FlatEncoder

_BUCKET_ELEMENTS = 4 << 20


@dataclass
class _Bucket:
    start: int
    end: int | None = None
    pairs: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)  # parameter, flat view
    arrived: int = 0  # The gradients that the current backward pass has delivered.

    def grads(self) -> list[Tensor]:
        return [parameter.grad for parameter, _ in self.pairs if parameter.grad is not None]


class GradientSum:
    """One fp32 buffer: the gradients in the weights' layout, then room for `extra` means."""

    def __init__(self, encoder: FlatEncoder, extra: int, ranks: Ranks) -> None:
        self._ranks, self._stream = ranks, encoder.gradient_stream
        slots = encoder.trained_slots
        self._names = dict(zip(encoder.parameters, (slot.name for slot in slots), strict=True))
        self.buffer = encoder.weights.new_zeros(slots[-1].end + extra)
        self.grad, self._extra = self.buffer.split([slots[-1].end, extra])
        self._in_flight: list[Any] = []
        self._is_first = self._is_last = True  # Of the step's backward passes.

        buckets = [_Bucket(0)]
        for slot, parameter in zip(slots, encoder.parameters, strict=True):
            if slot.start - buckets[-1].start >= _BUCKET_ELEMENTS and slot.is_multiplied:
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

    def accumulate(self, loss: Tensor, is_first: bool, is_last: bool) -> None:
        """One micro-batch's backward pass. Only during the last one do the buckets travel."""
        self._is_first, self._is_last = is_first, is_last
        loss.backward()
        self._require_every_gradient()
        for bucket in self._early:
            bucket.arrived = 0
        self._stream.join(*self._last.grads())
        self._collect(self._last)

    def _arrive(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.arrived += 1
        if bucket.arrived == len(bucket.pairs):
            # On the stream that may still be computing them, so that the main one need not wait.
            with self._stream.fork(*bucket.grads()):
                self._collect(bucket)
                if self._is_last:
                    self._send(bucket)

    def _collect(self, bucket: _Bucket) -> None:
        # A multi-tensor copy is one launch only if its sources share a dtype.
        for dtype in {parameter.dtype for parameter, _ in bucket.pairs}:
            views = [view for parameter, view in bucket.pairs if parameter.dtype == dtype]
            grads = [p.grad for p, _ in bucket.pairs if p.dtype == dtype and p.grad is not None]
            (torch._foreach_copy_ if self._is_first else torch._foreach_add_)(views, grads)
        for parameter, _ in bucket.pairs:
            parameter.grad = None

    def _send(self, bucket: _Bucket) -> None:
        if self._ranks.connected:
            span = self.buffer[bucket.start : bucket.end]
            self._in_flight.append(dist.all_reduce(span, async_op=True))

    def finish(self, extras: list[Tensor]) -> tuple[Tensor, ...]:
        """Complete the sum, and return the ranks' mean of each extra vector."""
        lengths = [len(extra) for extra in extras]
        means = torch.cat(extras, out=self._extra[: sum(lengths)]).div_(self._ranks.size)
        self._send(self._last)
        while self._in_flight:
            self._in_flight.pop().wait()  # On a GPU the stream waits, not the host.
        return tuple(means.split(lengths))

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
