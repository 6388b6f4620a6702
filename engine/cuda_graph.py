"""The whole step, collectives included, captured once and replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mocofast.engine.batch import Batch
from mocofast.engine.step import TrainStep

_WARM_UP_CALLS = 3


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Run `work` a few times, so that kernels compile and cuDNN chooses, and then record it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            work()
    # NCCL's watchdog thread makes CUDA calls of its own, which must not void the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph


@contextmanager
def graphed(step: TrainStep, inputs: Batch) -> Iterator[Callable[[Batch], None]]:
    """`step` as a graph, with its state as it was. `inputs` become the graph's own buffers."""
    before = step.snapshot()
    try:
        graph = capture(lambda: step(inputs))
    finally:
        torch.cuda.synchronize()
        step.restore(before)
    del before

    def replay(batch: Batch) -> None:
        for buffer, tensor in zip(inputs, batch, strict=True):
            buffer.copy_(tensor)
        graph.replay()

    yield replay
    torch.cuda.synchronize()
    graph.reset()  # NCCL cannot shut down while a graph holds its calls.
