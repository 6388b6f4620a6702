"""Work that runs beside the main stream's, also inside a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """Unless `enabled`, the work simply runs in its turn.

    torch's allocator hands freed memory back to the stream that allocated it. So a tensor that
    crosses between the streams must be recorded on the other one.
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
