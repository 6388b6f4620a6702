"""A CUDA graph: capture notes each operation with its memory, and replay runs them again.

No Python of the captured code runs in a replay, so a value that it baked in stays baked in.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


@contextmanager
def unsimulated():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(values):
    """Several times as fast as torch's `tree_leaves`, and it runs thrice for each operation."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return (
        [t for value in values for t in tensors_in(value)]
        if isinstance(values, tuple | list)
        else []
    )


class Address:
    """What a graph remembers of a tensor. It does not keep the memory alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if self.storage() is None:
            raise RuntimeError("CUDA error: the graph uses memory that was freed")
        return torch.empty(0, dtype=self._dtype).set_(self.storage(), *self._layout)


class Graph:
    def __init__(self, timeline):
        self._timeline = timeline
        self._nodes, self._pool, self._streams = [], [], []
        self._replays = []
        self.most_replays_in_flight = 0
        self.holds_collectives = False

    def add_stream(self, stream):
        stream.capture = self
        self._streams.append(stream)

    @contextmanager
    def capturing(self, stream=None, capture_error_mode="global"):
        timeline = self._timeline
        timeline.synchronize()  # As torch.cuda.graph does.
        self.add_stream(stream)
        try:
            with timeline.on_stream(stream):
                yield
            if any(stream.clock[other] < other.clock[other] for other in self._streams):
                raise RuntimeError("CUDA error: capturing stream has unjoined work")
        finally:
            for joined in self._streams:
                joined.capture = None
            timeline.synchronize()  # Nothing that was captured is really in flight.

    def add_node(self, run, inputs, outputs, writes):
        """`run(*inputs)` gave `outputs`. What was allocated in the capture is the graph's own."""

        def remember(tensor):
            block = self._timeline.block_of(tensor)
            if block is None:
                return tensor.clone()  # A scalar on the host is passed by value.
            if block.capture is self:
                self._pool.append(tensor.untyped_storage())
            return Address(tensor)

        node = inputs, tensors_in(outputs), writes
        self._nodes.append((run, tree_map_only(torch.Tensor, remember, node)))

    def replay(self):
        timeline = self._timeline
        with timeline.lock, unsimulated(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for run, node in self._nodes:
                inputs, outputs, writes = tree_map_only(Address, Address.tensor, node)
                timeline.access("a graph's replay", tensors_in(inputs), outputs + writes)
                for output, value in zip(outputs, tensors_in(run(*inputs)), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)
        self._replays = [event for event in self._replays if not event.query()]
        self._replays.append(timeline.current_stream().record_event())
        self.most_replays_in_flight = max(self.most_replays_in_flight, len(self._replays))

    @property
    def in_flight(self):
        return not all(event.query() for event in self._replays)

    def reset(self):
        self.was_reset_in_flight = self.in_flight
        self._nodes, self._pool, self.holds_collectives = [], [], False
