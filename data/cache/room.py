"""How much memory the cache of decoded images may take."""

import torch

from mocofast.base.container import free_memory, memory_limit

HOST_SHARE, DEVICE_SHARE = 0.5, 0.25  # Of all the memory that there is.
# The cache leaves this much of the host's memory free, for checkpoints and for other programs.
_SPARE_SHARE, _LEAST_SPARE, _MOST_SPARE = 0.2, 0.5e9, 16e9


def memory_of(device: torch.device) -> int:
    """Return a GPU's memory, or the host's within any container's limit."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory_limit()


def room_on_host(most_gb: float | None = None) -> int:
    """`most_gb` replaces the default share, but memory that is in use is never counted."""
    most = HOST_SHARE * memory_limit() if most_gb is None else most_gb * 1e9
    return max(0, int(min(most, free_memory() - _spare())))


def is_memory_short() -> bool:
    """A step on a CPU takes its memory only after the start, so a filling cache keeps asking."""
    return free_memory() < _spare()


def room_on_gpu(device: torch.device, step_bytes: int = 0) -> int:
    """`step_bytes` is what torch will hold for the largest step, which may be yet to come."""
    free, _ = torch.cuda.mem_get_info(device)
    free -= max(0, step_bytes - torch.cuda.memory_reserved(device))
    # Half of the rest stays free for the batches in flight and for the kNN measurements.
    return max(0, int(min(DEVICE_SHARE * memory_of(device), free / 2)))


def _spare() -> float:
    return min(max(_SPARE_SHARE * memory_limit(), _LEAST_SPARE), _MOST_SPARE)
