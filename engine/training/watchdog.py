"""Guards against hangs: ending a rank that makes no progress, and a bounded wait for the GPU."""

import faulthandler
import threading

import torch

_STDERR = 2
_SECONDS_FOR_THE_DEVICE = 15  # Well within the 30 that torchrun and SLURM grant.


def watch_for_hang(timeout_s: int) -> None:
    """Start or restart a timer that ends this process if it runs out after `timeout_s` seconds.

    It then prints every thread's stack and exits with status 1. NCCL's own time-out does not see
    collectives inside a CUDA graph, nor a stuck file system.
    """
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_STDERR)


def stop_watching() -> None:
    faulthandler.cancel_dump_traceback_later()


def finishes_soon(device: torch.device) -> bool:
    """Wait a few seconds for the work queued on `device`, and return whether it has finished.

    It may never finish, since a step can be waiting for a rank that is gone.
    """
    if device.type != "cuda":
        return True
    sent = torch.cuda.current_stream(device).record_event()
    waiter = threading.Thread(target=sent.synchronize, daemon=True)
    waiter.start()
    waiter.join(_SECONDS_FOR_THE_DEVICE)
    return not waiter.is_alive()
