"""Stand-ins for NCCL, DALI and nvJPEG. Their CPU forms do the work, on streams of their own."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
import torchvision.io

from tests.simulated_gpu.graph import unsimulated
from tests.simulated_gpu.timeline import Stream


def nccl(timeline, graphs):
    """Replacements in `torch.distributed`. gloo carries the data."""
    init, all_reduce, destroy = dist.init_process_group, dist.all_reduce, dist.destroy_process_group
    stream = Stream(timeline)

    def init_process_group(backend, **options):
        assert backend == "cpu:gloo,cuda:nccl"
        init("gloo", **options)

    def overlapped_all_reduce(tensor, async_op=False, **options):
        if not (async_op and timeline.block_of(tensor)):
            return all_reduce(tensor, async_op=async_op, **options)
        stream.wait_stream(timeline.current_stream())
        with timeline.on_stream(stream):
            all_reduce(tensor, **options)
        done = stream.record_event()
        return SimpleNamespace(wait=lambda: timeline.current_stream().wait_event(done))

    def require_no_graph():
        if any(graph.holds_collectives for graph in graphs):
            timeline.report("NCCL's shutdown hangs while a graph holds its calls")

    def destroy_process_group():
        require_no_graph()
        destroy()

    return {
        "init_process_group": init_process_group,
        "all_reduce": overlapped_all_reduce,
        "destroy_process_group": destroy_process_group,
    }


def _decoded_on(timeline, stream, pixels):
    """Once freed, the decoder writes this memory again, and waits for none of torch's streams."""
    with unsimulated():
        pixels = pixels.clone()
        timeline.allocate(pixels, stream)
    return pixels


def nvjpeg(timeline):
    """A replacement for `torchvision.io.decode_jpeg`. Like the GPU's, its pictures are planar."""
    decode, stream = torchvision.io.decode_jpeg, Stream(timeline)

    def decode_jpeg(files, mode, device):
        assert device.type == "cuda" and not any(map(timeline.block_of, files))
        return [_decoded_on(timeline, stream, p.contiguous()) for p in decode(files, mode)]

    return decode_jpeg


class DaliPipeline:
    """Constructs and serialises the GPU graph, which needs no driver, and runs the CPU's."""

    def __init__(self, timeline, define, *, on_gpu, device_id, **options):
        assert on_gpu and device_id == 0
        assert b"mixed" in define(on_gpu=True, device_id=None, **options).serialize()
        self._on_cpu = define(on_gpu=False, device_id=None, **options)
        self._timeline, self._stream = timeline, Stream(timeline)
        self.build = self._on_cpu.build

    def run(self, **inputs):
        return tuple(map(self._on_the_device, self._on_cpu.run(**inputs)))

    def _on_the_device(self, output):
        views = _decoded_on(self._timeline, self._stream, torch.from_dlpack(output.as_tensor()))
        return SimpleNamespace(as_tensor=lambda: _Exported(views))


class _Exported:
    def __init__(self, views):
        self.views = views


def from_dlpack(exported):
    return exported.views
