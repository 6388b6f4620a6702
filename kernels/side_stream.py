"""A second CUDA stream for work that overlaps the main stream's, also inside a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """A second CUDA stream: `fork` runs work on it, and `join` makes the current stream wait.

    If `enabled` is False, there is no second stream and the work runs in order on the current one.

    torch's allocator hands freed memory back to the stream that allocated it, so a tensor that
    crosses between the streams must be recorded on the other one. Pass such tensors to `fork` and
    `join`, which record them.
    """

    def __init__(self, enabled: bool) -> None:
        self.is_enabled = enabled
        self._stream = torch.cuda.Stream() if enabled else None

    @contextmanager
    def fork(self, *inputs: Tensor) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        for tensor in inputs:
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            yield

    def join(self, *results: Tensor) -> None:
        if self._stream is not None:
            main = torch.cuda.current_stream()
            main.wait_stream(self._stream)
            for tensor in results:
                tensor.record_stream(main)


IN_TURN = SideStream(enabled=False)
