"""Capturing the whole training step, collectives included, as one CUDA graph that is replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mocofast.base.errors import UsageError
from mocofast.engine.training.batch import Batch, BatchMaker
from mocofast.engine.training.step import TrainStep

_WARM_UP_CALLS = 3


@contextmanager
def captured(work: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Capture `work` as a CUDA graph, and yield a function that replays it.

    `work` first runs a few times for real, so that its kernels are compiled before the capture.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            work()
    try:
        _record(work, graph, stream)
        yield graph.replay
        # Wait only if there was no error. After one, a replay may be waiting for a lost rank.
        torch.cuda.synchronize()
    finally:
        graph.reset()  # NCCL cannot shut down while a graph holds its calls.


def _record(
    work: Callable[[], object], graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream
) -> None:
    """Record `work` into `graph`. A failure raises an error, with no fallback to eager steps.

    The process cannot go on using the GPU after a failure: the step would be half done, torch's
    allocator may stay in capture mode, and NCCL needs either all ranks to capture or none.
    """
    try:
        # NCCL's watchdog thread makes CUDA calls of its own, which must not void the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    except RuntimeError as error:
        # Ending a broken capture raises an error of its own, which hides the first one.
        cause = error.__context__ or error
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise UsageError(
            f"Capturing the CUDA graph failed: {cause}",
            "Run the same command with --train.cuda_graph false.",
        ) from error


@contextmanager
def step_runner(step: TrainStep, make_batch: BatchMaker) -> Iterator[Callable[[Batch], None]]:
    """Yield a function that runs one training step on a batch.

    It replays a CUDA graph of `step` if the step's runtime asks for one, and is otherwise `step`
    itself.
    """
    if not step.runtime.cuda_graph:
        yield step
        return

    # The graph reads its inputs from these fixed tensors, so each batch is copied into them.
    inputs = make_batch(make_batch.random_views(step.size), 0)
    before_warm_up = step.snapshot()
    with captured(lambda: step(inputs)) as replay:
        step.restore(before_warm_up)
        del before_warm_up

        def run_step(batch: Batch) -> None:
            for buffer, tensor in zip(inputs.tensors(), batch.tensors(), strict=True):
                buffer.copy_(tensor)
            replay()

        yield run_step
