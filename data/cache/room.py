"""How much memory the cache of decoded images may take."""

import torch

from mocofast.base.container import free_memory, memory_limit

HOST_SHARE, DEVICE_SHARE = 0.5, 0.25  # The cache's largest share of the total memory.
# The cache leaves this much of the host's memory free, for checkpoints and for other programs.
_SPARE_SHARE, _LEAST_SPARE, _MOST_SPARE = 0.2, 0.5e9, 16e9


def memory_of(device: torch.device) -> int:
    """Return the device's total memory in bytes. For a CPU, any container's limit applies."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory_limit()


def room_on_host(most_gb: float | None = None) -> int:
    """Return how many bytes of host memory the cache of decoded images may take.

    `most_gb` replaces the default limit, which is a share of the total memory. Either way, the
    result is at most the free memory less a reserve.
    """
    most = HOST_SHARE * memory_limit() if most_gb is None else most_gb * 1e9
    return max(0, int(min(most, free_memory() - _spare())))


def is_memory_short() -> bool:
    """Return whether the host's free memory has fallen below the reserve that the cache must leave.

    The cache checks this repeatedly as it fills, since a training step on a CPU allocates its
    memory only after the cache has been sized.
    """
    return free_memory() < _spare()


def room_on_gpu(device: torch.device, step_bytes: int = 0) -> int:
    """Return how many bytes of GPU memory the cache of decoded images may take.

    `step_bytes` is the memory that torch will hold for the run's largest training step. It is set
    aside even if that step has not run yet.
    """
    free, _ = torch.cuda.mem_get_info(device)
    free -= max(0, step_bytes - torch.cuda.memory_reserved(device))
    # Half of the rest stays free for the batches in flight and for the kNN measurements.
    return max(0, int(min(DEVICE_SHARE * memory_of(device), free / 2)))


def _spare() -> float:
    return min(max(_SPARE_SHARE * memory_limit(), _LEAST_SPARE), _MOST_SPARE)
