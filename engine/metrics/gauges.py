"""Extra readings for the metrics log: effective rank, peak memory and the GPU's ideal speed.

They are taken between training steps, never inside one.
"""

import resource

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.passes import work_in_passes

# Dense 16-bit TFLOP/s with fp32 accumulation, as NVIDIA states them. The first key that occurs in
# the device's name is used.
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
    """Return how many directions the vectors really use: exp of the entropy of the singular values.

    The result is 1 for a collapse, and at most the number of rows or of columns (Roy and Vetterli,
    2007). It is None if any value is not finite.
    """
    rows = vectors.flatten(0, -2).cpu().double()
    if not rows.isfinite().all():
        return None
    singular = torch.linalg.eigvalsh(rows.T @ rows).clamp_min(0).sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


def peak_memory_gb(device: torch.device) -> float:
    """Return the peak memory so far: of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def seconds_per_image_at_peak(config: Config, device: torch.device) -> float | None:
    """Return the time that training on one image would take at the GPU's peak FLOP/s, for the MFU.

    It counts the step's forward and backward passes through the plain network, and no added work.
    Return None for an unknown device, and for a teacher that runs in the step, whose work is not
    counted.
    """
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    tflops = next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)
    if tflops is None or config.moco.method.teacher == "live":
        return None
    # Other people's backbones may read their tensors' values, which the meta device lacks.
    size, where = config.view_size, "meta" if config.model.is_timms else "cpu"
    with torch.random.fork_rng(devices=[]):
        # The encoder is built first and then moved, since not all of timm's models can be built on
        # the meta device.
        encoder = Encoder(config).to(where).eval()
    with FlopCounterMode(display=False) as counter:
        encoder.head(
            encoder.backbone(torch.empty(1, config.data.channels, size, size, device=where))
        )
    return work_in_passes(config) * int(counter.get_total_flops()) / (tflops * 1e12)
