"""Summing gradients over the ranks, in buckets that are all-reduced during the backward pass."""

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
    # Each parameter, with its gradient's view of the flat buffer.
    pairs: list[tuple[nn.Parameter, Tensor]] = field(default_factory=list)
    arrived: int = 0  # The number of gradients that the current backward pass has delivered.

    def grads(self) -> list[Tensor]:
        return [parameter.grad for parameter, _ in self.pairs if parameter.grad is not None]


class GradientSum:
    """Collects an encoder's gradients in one flat fp32 buffer, and sums it over the ranks.

    The gradients have the same layout as the weights. After them is room for `extra` more numbers,
    which `finish` averages over the ranks.
    """

    def __init__(self, encoder: FlatEncoder, extra: int, ranks: Ranks) -> None:
        self._ranks, self._stream = ranks, encoder.gradient_stream
        slots = encoder.trained_slots
        self._names = dict(zip(encoder.parameters, (slot.name for slot in slots), strict=True))
        self.buffer = encoder.weights.new_zeros(slots[-1].end + extra)
        self.grad, self._extra = self.buffer.split([slots[-1].end, extra])
        self._in_flight: list[Any] = []
        # Whether the current backward pass is the step's first, and whether it is the last.
        self._is_first = self._is_last = True

        buckets = [_Bucket(0)]
        for slot, parameter in zip(slots, encoder.parameters, strict=True):
            if slot.start - buckets[-1].start >= _BUCKET_ELEMENTS and slot.is_multiplied:
                buckets[-1].end = slot.start
                buckets.append(_Bucket(slot.start))
            buckets[-1].pairs.append((parameter, slot.view(self.grad)))
        # The last bucket ends with the extra numbers, so it waits for `finish`.
        *self._early, self._last = buckets
        for bucket in self._early:
            # The hooks hold weak references, or they would keep every buffer alive after the run.
            hook = partial(GradientSum._arrive, proxy(self), proxy(bucket))
            for parameter, _ in bucket.pairs:
                parameter.register_post_accumulate_grad_hook(hook)

    def accumulate(self, loss: Tensor, is_first: bool, is_last: bool) -> None:
        """Run one micro-batch's backward pass, and accumulate its gradients in the flat buffer.

        `is_first` and `is_last` give its place in the step. The all-reduces start only in the last.
        """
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
            # This runs on the stream that may still be computing the gradients, so that the main
            # stream need not wait.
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
        """Complete the gradients' all-reduce, and return the ranks' mean of each of `extras`."""
        lengths = [len(extra) for extra in extras]
        means = torch.cat(extras, out=self._extra[: sum(lengths)]).div_(self._ranks.size)
        self._send(self._last)
        while self._in_flight:
            self._in_flight.pop().wait()  # On a GPU the stream waits, not the host.
        return tuple(means.split(lengths))

    def _require_every_gradient(self) -> None:
        """Raise `TrainingError` if a trained parameter got no gradient in the backward pass.

        Otherwise one missing gradient would silently keep its whole bucket from being summed.
        """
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
