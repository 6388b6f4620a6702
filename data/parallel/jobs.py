"""An ordered map over worker processes, for jobs that take long and write files."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from mocofast.data.parallel.workers import in_order
from mocofast.errors import UsageError
from mocofast.signals import leave_stop_signals_to_parent

T = TypeVar("T")
R = TypeVar("R")

_JOBS_PER_WORKER = 4  # Jobs differ in length, and a slow one must not leave the others idle.


def map_jobs(
    function: Callable[[T], R], jobs: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Unlike the loader's, these workers end in the middle of a job when the caller does."""
    if workers <= 1:
        yield from map(function, jobs)
        return
    # Only the parent holds the writing end, so even its `kill -9` closes the pipe.
    reading_end, writing_end = os.pipe()
    arguments = function, reading_end, writing_end
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_job_worker, arguments)
    try:
        yield from in_order(pool, _run_job, jobs, ahead=_JOBS_PER_WORKER * workers)
        pool.shutdown()
    except BrokenProcessPool as error:
        raise UsageError(
            "A worker process was killed, perhaps for want of memory. Run the same command again, "
            "on fewer workers or cores."
        ) from error
    finally:
        os.close(writing_end)
        os.close(reading_end)
        pool.shutdown()


_job_function: Callable[[Any], Any]  # In a worker. It is inherited, so it need not be pickled.
_may_send_results = threading.Lock()
_SECONDS_TO_SEND = 0.2


def _start_job_worker(function: Callable[[Any], Any], reading_end: int, writing_end: int) -> None:
    global _job_function
    _job_function = function
    gc.freeze()  # See `process_pool.py`.
    leave_stop_signals_to_parent()
    os.close(writing_end)

    def exit_with_parent() -> None:
        os.read(reading_end, 1)
        # The pool would wait for ever for the rest of a result that is cut off.
        _may_send_results.acquire()
        time.sleep(_SECONDS_TO_SEND)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_job(job: Any) -> Any:
    try:
        return _job_function(job)
    finally:
        with _may_send_results:
            pass
