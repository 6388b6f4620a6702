"""Streams, events and device memory, with vector clocks that tell which work is ordered."""

import os
import threading
import time
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager

import torch


def caller():
    """The innermost line of the product or of a test."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("mocofast", "tests.")) and "simulated_gpu." not in module:
            return f"{module}:{line}"
    return "an unknown place"


class Timeline:
    """A clock maps each stream to the number of its operations that are known to be done."""

    def __init__(self):
        self.lock = threading.RLock()  # Triton's interpreter is not thread-safe either.
        self.races = []
        self.host_clock = Counter()
        self.streams = []
        self.default_stream = Stream(self)
        self.memory = {}
        self._thread = threading.local()
        self._process = os.getpid()

    def report(self, race):
        self.races.append(f"{race} (at {caller()})")

    def current_stream(self, device=None):
        if os.getpid() != self._process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return getattr(self._thread, "stream", self.default_stream)

    @contextmanager
    def on_stream(self, stream):
        previous = self.current_stream()
        self._thread.stream = stream or previous
        try:
            yield
        finally:
            self._thread.stream = previous

    def host_waits_for(self, clock):
        if self.current_stream().capture:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        with self.lock:
            self.host_clock |= clock

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    def block_of(self, tensor):
        """The tensor's device memory, or None for a tensor on the host."""
        if tensor.layout != torch.strided:
            return None
        return self.memory.get(id(tensor.untyped_storage()))

    def allocate(self, tensor, owner):
        storage = tensor.untyped_storage()
        if id(storage) not in self.memory and not tensor.is_meta:
            self.memory[id(storage)] = Block(owner)
            weakref.finalize(storage, self._free, id(storage)).atexit = False

    def _free(self, key):
        """The allocator gives freed memory to its own stream at once, unless told of others."""
        block = self.memory.pop(key)
        if os.getpid() != self._process or block.capture:  # A graph's pool is never handed out.
            return
        with self.lock:
            for stream, count in block.last_use.items():
                finished = max(self.host_clock[stream], block.owner.clock[stream])
                if finished < count and stream not in block.recorded:
                    self.report(f"memory of {block.owner} was freed while {stream} may use it")

    def access(self, name, reads, writes):
        """One operation on the current stream."""
        stream = self.current_stream()
        with self.lock:
            stream.clock |= self.host_clock
            stream.clock[stream] += 1
            for tensors, is_write in (reads, False), (writes, True):
                for tensor in tensors:
                    block = self.block_of(tensor)
                    other = block and block.use(stream, byte_range(tensor), is_write)
                    if other:
                        self.report(f"{name} on {stream} is not ordered after {other}")


def byte_range(tensor):
    if not tensor.numel():
        return range(0)
    extent = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = tensor.storage_offset()
    return range(first * tensor.itemsize, (first + extent + 1) * tensor.itemsize)


class Block:
    """One allocation, and the latest use of each of its ranges by each stream."""

    def __init__(self, owner):
        self.owner, self.recorded = owner, set()
        self.capture = owner.capture
        self.last_use, self._uses = {}, {}

    def use(self, stream, span, is_write):
        """Returns a stream whose conflicting use this one has not waited for, if there is one."""
        count = stream.clock[stream]
        self._uses.setdefault(stream, {})[span, is_write] = self.last_use[stream] = count
        for other, last in self.last_use.items():
            if stream.clock[other] >= last:
                continue
            for (theirs, was_write), when in self._uses[other].items():
                overlaps = max(span.start, theirs.start) < min(span.stop, theirs.stop)
                if overlaps and (is_write or was_write) and stream.clock[other] < when:
                    return other
        return None


class Stream:
    def __init__(self, timeline, device=None):
        self._timeline, self._number = timeline, len(timeline.streams)
        self.clock = Counter()
        self.capture = None  # The graph that this stream's work goes into.
        timeline.streams.append(self)

    def __repr__(self):
        return f"stream {self._number}"

    def record_event(self):
        event = Event(self._timeline)
        event.record(self)
        return event

    def wait_event(self, event):
        with self._timeline.lock:
            self.clock |= event.clock
        if event.capture:
            event.capture.add_stream(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self._timeline.host_waits_for(self.clock)


class Event:
    def __init__(self, timeline, enable_timing=False):
        self._timeline = timeline

    def record(self, stream=None):
        stream = stream or self._timeline.current_stream()
        with self._timeline.lock:
            stream.clock[stream] += 1
            self.clock, self.capture = stream.clock.copy(), stream.capture
        self._seconds = time.perf_counter()

    def synchronize(self):
        self._timeline.host_waits_for(self.clock)

    def query(self):
        return self.clock <= self._timeline.host_clock

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (later._seconds - self._seconds)
