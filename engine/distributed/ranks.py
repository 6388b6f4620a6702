"""A job's training processes (ranks): joining their process group, and their collective calls."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _abort_process_group

from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.signals import Stopped
from mocofast.engine.cpu_threads import sharing_the_cores
from mocofast.engine.distributed.rendezvous import connect, slurm_environment

log = logging.getLogger(__name__)
T = TypeVar("T")

_SHARED_ERRORS = UsageError, TrainingError, Stopped
_HEARTBEAT_S = 0.25  # This is well below the shortest allowed `train.timeout_s`.
# torch 2.11 has only `all_gather_into_tensor`, a name that torch 2.14 deprecates.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
# The flag is shared by all threads, since on a GPU autograd runs in a thread of its own.
_keeps_to_itself = threading.Event()


@contextmanager
def means_of_this_rank() -> Iterator[None]:
    """Make `Ranks.mean` return this rank's own value, with no all-reduce, inside the block.

    The call then waits for no other rank. This also applies to code that is already compiled.
    """
    _keeps_to_itself.set()
    try:
        yield
    finally:
        _keeps_to_itself.clear()


def _mean(local: Tensor, ranks: int) -> Tensor:
    if _keeps_to_itself.is_set():
        return local.clone(memory_format=torch.contiguous_format)
    mean = (local / ranks).contiguous()
    dist.all_reduce(mean)
    return mean


# The compiler keeps an operator in its graph and calls it as it is, so eager code and compiled
# code make the very same collective call.
_mean_as_operator = torch.library.custom_op("mocofast::mean_over_ranks", _mean, mutates_args=())
_mean_as_operator.register_fake(lambda local, _: local.new_empty(local.shape))


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank in a job, with the collective operations over all ranks.

    `connected` means that a process group exists. A process group of only one rank is still
    connected, and makes every collective call.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    connected: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def describe(self) -> str:
        backend = "NCCL" if self.device.type == "cuda" else "gloo"
        return f"{backend}, {self.size} ranks" if self.connected else "none, one process"

    def share(self, count: int) -> slice:
        """Return this rank's slice of `count` items that the ranks split evenly and in order."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather(self, local: Tensor) -> Tensor:
        """Return every rank's `local` tensor, concatenated along dimension 0 in rank order."""
        if not self.connected:
            return local
        gathered = local.new_empty((self.size * len(local), *local.shape[1:]))
        _all_gather(gathered, local.contiguous())
        return gathered

    def mean(self, local: Tensor) -> Tensor:
        if not self.connected:
            return local / self.size
        exchange = _mean_as_operator if torch.compiler.is_compiling() else _mean
        return exchange(local, self.size)

    def gather_objects(self, local: T) -> list[T]:
        gathered = [local] * self.size
        if self.connected:
            dist.all_gather_object(gathered, local)
        return gathered

    def any(self, flag: bool) -> bool:
        """Return whether any rank's `flag` is set. The CPUs exchange it, so it waits for no GPU."""
        count = torch.tensor([int(flag)])
        if self.connected:
            dist.all_reduce(count)
        return bool(count)

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, however long it takes. All ranks get its result.

        All ranks also raise its `UsageError`, `TrainingError` or `Stopped`. `work` must make no
        collective call.
        """
        outcome: Any = None
        if self.leads:
            with self._heartbeat():
                try:
                    outcome = work()
                except _SHARED_ERRORS as error:
                    outcome = error
        # Each heartbeat from rank 0 is a collective call, which restarts the time-out.
        while self.size > 1 and self.any(False):
            pass
        result: T = self.gather_objects(outcome)[0]
        if isinstance(result, _SHARED_ERRORS):
            raise result
        return result

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        finished = threading.Event()

        def beat() -> None:
            while self.size > 1 and not finished.wait(_HEARTBEAT_S):
                self.any(True)

        with ThreadPoolExecutor(1) as thread:
            beating = thread.submit(beat)
            try:
                yield
            finally:
                finished.set()
        beating.result()  # This raises if contact with another rank was lost.

    def require_agreement(self, values: Mapping[str, Any], subject: str) -> None:
        first, *others = self.gather_objects(dict(values))
        for rank, other in enumerate(others, start=1):
            differences = [
                f"  {key}: {first.get(key)!r} on rank 0, {other.get(key)!r} on rank {rank}"
                for key in first | other
                if first.get(key) != other.get(key)
            ]
            if differences:
                remedy = "Start all ranks with the same command, on the same files."
                raise UsageError(f"The ranks disagree on {subject}:", *differences[:8], remedy)


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if gpus == 1 and "LOCAL_WORLD_SIZE" not in os.environ:
        local_rank = 0  # SLURM may show each task only its own GPU.
    if local_rank >= gpus:
        raise UsageError(
            f"Local rank {local_rank} has no GPU: there are {gpus}. Start fewer ranks."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


@contextmanager
def join_ranks(timeout_s: int = 1800) -> Iterator[Ranks]:
    """Connect to the job's other processes, if there are any, and yield the `Ranks`.

    A nested call reuses the process group of the outer one.
    """
    # SLURM's values go into the environment, because torch's rendezvous reads them there, and so
    # does the command line when it chooses which rank prints.
    os.environ.update(slurm_environment(os.environ))
    device = local_device()
    with (
        sharing_the_cores() if device.type == "cpu" else nullcontext(),
        _group(device, timeout_s) as ranks,
    ):
        yield ranks


@contextmanager
def _group(device: torch.device, timeout_s: int) -> Iterator[Ranks]:
    owned = "RANK" in os.environ and not dist.is_initialized()
    if owned:
        if device.type == "cuda":
            _prepare_nccl()
        connect("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout_s)
    if not dist.is_initialized():
        yield Ranks(device)
        return
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size(), connected=True)
    except BaseException as error:
        if owned:
            # Abort, since a clean shutdown would wait for ranks that may be dead. If the process
            # group were left open, one of its threads could abort the process as Python exits.
            _abort_process_group()
        if _is_lost_contact(error):
            raise TrainingError(
                "Lost contact with another rank; see its log. The same command continues.",
                *str(error).splitlines(),
            ) from error
        raise
    if owned:
        dist.destroy_process_group()


def _is_lost_contact(error: BaseException) -> bool:
    # gloo reports a dead or silent peer as a plain RuntimeError.
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, dist.DistError)


def _prepare_nccl() -> None:
    # With this variable at 1 (torchrun's value) or 3 (torch's default), NCCL's watchdog ends this
    # process about a minute after another rank has failed, even while it saves a checkpoint.
    # `_abort_process_group` also asks for 0. A rank that stays stuck is still ended by NCCL's
    # monitor thread, eight minutes later.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # Registering a CUDA graph's buffers with NCCL is known to hang on some systems.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if os.environ.get("LOCAL_RANK") == "1" and torch.cuda.device_count() == 1:
        log.warning(
            "Each rank sees only its own GPU, as under `srun --gpus-per-task=1`. NCCL often fails "
            "then, with 'invalid device ordinal'. Ask for --gpus-per-node instead."
        )
