"""An ordered map over forked worker processes, which always end when their parent does.

torch's DataLoader is not used. It raises a dead worker's error in the middle of whatever the main
thread is doing, waits for ever at exit for workers that ignore SIGTERM, and needs /dev/shm.
"""

import ctypes
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from itertools import cycle
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn, TypeVar

import torch

from mocofast.base.errors import TrainingError
from mocofast.base.signals import leave_stop_signals_to_parent
from mocofast.data.parallel.shared_ring import memory_file

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_WORKER = 2  # The number of items by which each worker process runs ahead.
_LARGE_BYTES = 1 << 16  # Arrays of this size or more go through shared memory, not the pipe.
_PR_SET_PDEATHSIG = 1


class WorkerKilled(TrainingError):
    pass


def map_in_processes(
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item in order, computed ahead in `workers` processes.

    The workers are forked, so they share the parent's memory, such as the dataset's index. With 0
    workers, the calling process does the work. Close the generator to end the workers.
    """
    if not workers:
        yield from map(function, items)
        return
    with ExitStack() as stack:
        pool = [stack.enter_context(closing(_Worker(function))) for _ in range(workers)]
        busy: deque[_Worker] = deque()
        for worker, item in zip(cycle(pool), items):
            if len(busy) < ITEMS_PER_WORKER * workers:
                worker.send(item)
                busy.append(worker)
                continue
            result = busy.popleft().receive()
            worker.send(item)
            busy.append(worker)
            yield result
        while busy:
            yield busy.popleft().receive()


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._pipe, other_end = multiprocessing.Pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            _serve(function, other_end, parent)
        other_end.close()

    def send(self, item: object) -> None:
        try:
            self._pipe.send(item)
        except ConnectionError as error:
            raise self._killed() from error

    def receive(self) -> Any:
        try:
            pickled, sizes = self._pipe.recv()
            arrays = _map_arrays(recv_handle(self._pipe), sizes) if sizes else []
        except (EOFError, OSError) as error:
            raise self._killed() from error
        result, failure = pickle.loads(pickled, buffers=arrays)
        if failure:
            raise failure
        return result

    def _killed(self) -> WorkerKilled:
        return WorkerKilled(
            "A worker process was killed, perhaps for want of memory. "
            "If it happens again, use fewer workers."
        )

    def close(self) -> None:
        """Kill the worker process with SIGKILL, and wait for it to end.

        It gets no chance to exit cleanly: it holds nothing that could be lost, and may be stuck in
        a read.
        """
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        # The parent's garbage may own threads or GPU memory, and freeing it here would hang.
        gc.freeze()
        leave_stop_signals_to_parent()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        torch.set_num_threads(1)
        while os.getppid() == parent:  # The parent may have died before `prctl` took effect.
            item = pipe.recv()
            try:
                _send_result(pipe, (function(item), None))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                _send_result(pipe, (None, error))
    finally:
        os._exit(1)  # This skips the exit handlers and unflushed files inherited from the parent.


class _TensorsAsArrays(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


def _send_result(pipe: Connection, result: object) -> None:
    large: list[memoryview] = []

    def stays_in_pickle(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes < _LARGE_BYTES:
            return True
        large.append(array.raw())
        return False

    pickled = io.BytesIO()
    _TensorsAsArrays(pickled, protocol=5, buffer_callback=stays_in_pickle).dump(result)
    if not large:
        pipe.send((pickled.getvalue(), []))
        return
    with open(memory_file(), "wb") as file:
        for array in large:
            file.seek(_aligned(file.tell()))
            file.write(array)
        file.flush()
        pipe.send((pickled.getvalue(), [array.nbytes for array in large]))
        send_handle(pipe, file.fileno(), os.getppid())


def _map_arrays(file: int, sizes: list[int]) -> list[memoryview]:
    """Memory-map the file descriptor, and return its consecutive buffers of these `sizes` in bytes.

    Nothing is copied. The memory is freed along with the last array that uses it.
    """
    memory, arrays, end = memoryview(mmap.mmap(file, 0)), [], 0
    os.close(file)
    for size in sizes:
        start = _aligned(end)
        end = start + size
        arrays.append(memory[start:end])
    return arrays


def _aligned(offset: int) -> int:
    return -(-offset // 64) * 64
