"""Putting the simulation in the place of `torch.cuda`, in every thread."""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torchvision.io
from triton.runtime.interpreter import InterpretedFunction

from mocofast.data.backends.choice import why_unavailable
from tests.simulated_gpu import libraries
from tests.simulated_gpu.graph import Graph
from tests.simulated_gpu.modes import GPU, Operations, simulate_kernel
from tests.simulated_gpu.timeline import Event, Stream, Timeline


def _cuda_api(timeline, graphs, capability, gpus):
    def new_graph():
        graphs.append(Graph(timeline))
        return graphs[-1]

    def allocated(device=None):
        return 0

    card = SimpleNamespace(total_memory=80 << 30, L2_cache_size=1 << 10)
    return {
        "is_available": lambda: True,
        "device_count": lambda: gpus,
        "set_device": lambda device: None,
        "device_of": lambda tensor: nullcontext(),
        "get_device_name": lambda device=None: "simulated GPU",
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: card,
        "is_bf16_supported": lambda including_emulation=True: capability >= (8, 0),
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": allocated,
        "max_memory_allocated": allocated,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "memory_reserved": allocated,
        "mem_get_info": lambda device=None: (card.total_memory, card.total_memory),
        "Stream": partial(Stream, timeline),
        "Event": partial(Event, timeline),
        "stream": timeline.on_stream,
        "current_stream": timeline.current_stream,
        "synchronize": timeline.synchronize,
        "CUDAGraph": new_graph,
        "graph": Graph.capturing,
        "is_current_stream_capturing": lambda: timeline.current_stream().capture is not None,
    }


class _CpuAutocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def _modes(timeline):
    operations = Operations(timeline)
    with operations, operations.placement:
        yield


def _replacements(timeline, graphs, capability, gpus):
    start_thread = threading.Thread._bootstrap_inner

    def start_simulated_thread(thread):
        with _modes(timeline):
            start_thread(thread)

    def record_stream(tensor, stream):
        timeline.block_of(tensor).recorded.add(stream)

    yield patch.object(torch.Tensor, "record_stream", record_stream)
    yield patch.multiple(torch.cuda, **_cuda_api(timeline, graphs, capability, gpus))
    yield patch.multiple(dist, **libraries.nccl(timeline, graphs))
    yield patch.object(torch, "autocast", _CpuAutocast)
    yield patch.object(threading.Thread, "_bootstrap_inner", start_simulated_thread)
    yield patch.object(
        InterpretedFunction, "run", simulate_kernel(timeline, InterpretedFunction.run)
    )
    yield patch.object(torchvision.io, "decode_jpeg", libraries.nvjpeg(timeline))
    if not why_unavailable("dali", GPU):
        from mocofast.data.backends import dali as dali_backend

        pipeline = partial(libraries.DaliPipeline, timeline, dali_backend.views_pipeline)
        yield patch.multiple(
            dali_backend, views_pipeline=pipeline, from_dlpack=libraries.from_dlpack
        )


@contextmanager
def simulated_gpu(capability=(9, 0), gpus=8):
    """Yields `races`, which must be empty at the end, and the `graphs` that were made."""
    timeline, graphs = Timeline(), []
    with ExitStack() as stack:
        for replacement in _replacements(timeline, graphs, capability, gpus):
            stack.enter_context(replacement)
        stack.enter_context(_modes(timeline))
        yield SimpleNamespace(races=timeline.races, graphs=graphs)
    assert not timeline.races, "\n".join(["Races:", *list(dict.fromkeys(timeline.races))[:10]])
