"""What a row says of the latest step and of the device. It is read between steps, never in one."""

import resource

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.passes import work_in_passes

# Dense 16-bit TFLOP/s with fp32 sums, as NVIDIA states them. The first name that fits counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100-SXM2": 125,
}


def effective_rank(vectors: Tensor) -> float | None:
    """How many directions the rows really use: exp of the entropy of their singular values.

    It is 1 for a collapse, and at most the number of rows or of columns (Roy and Vetterli, 2007).
    """
    rows = vectors.flatten(0, -2).cpu().double()
    if not rows.isfinite().all():
        return None
    singular = torch.linalg.eigvalsh(rows.T @ rows).clamp_min(0).sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


def peak_memory_gb(device: torch.device) -> float:
    """Of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def seconds_per_image_at_peak(config: Config, device: torch.device) -> float | None:
    """For the step's passes of the plain network, with no added work.

    It is None for an unknown card, and for a live teacher, whose work it does not count.
    """
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    tflops = next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)
    if tflops is None or config.moco.method.teacher == "live":
        return None
    # Another's code may read its tensors' values.
    size, where = config.view_size, "meta" if config.model.is_timms else "cpu"
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(config).to(where).eval()  # Not all of timm's can be built there.
    with FlopCounterMode(display=False) as counter:
        encoder.head(
            encoder.backbone(torch.empty(1, config.data.channels, size, size, device=where))
        )
    return work_in_passes(config) * int(counter.get_total_flops()) / (tflops * 1e12)
