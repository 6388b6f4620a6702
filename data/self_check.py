"""A few views from the chosen backend against the `cpu` backend's, on the user's own images."""

from dataclasses import replace

import torch

from mocofast.data.choice import backends_by_speed, why_unavailable
from mocofast.data.config import DataConfig
from mocofast.data.index import Index
from mocofast.data.loader import Loader
from mocofast.data.sampler import Plan
from mocofast.errors import UsageError
from mocofast.kernels.dispatch import triton_for

# GPU decoders upsample chroma in their own way. A swapped channel or a missed flip is far above.
_LARGEST_MEAN_ERROR = 4.0


def find_fault(loader: Loader, plan: Plan) -> str | None:
    plain = replace(loader.config, backend="cpu", color="auto")
    with triton_for([]):
        expected = Loader(loader.backend.index, plain, torch.device("cpu")).load(plan).pixels
    try:
        actual = loader.load(plan).pixels.cpu()
    except Exception as error:  # Drivers and decoders fail in many ways, with one remedy.
        return f"{type(error).__name__}: {error}"
    gap = (actual.float() - expected.float()).abs().mean().item()
    return None if gap <= _LARGEST_MEAN_ERROR else f"its views differ by a mean {gap:.1f}/255"


def checked_loader(index: Index, config: DataConfig, device: torch.device, plan: Plan) -> Loader:
    """The first loader that passes. One that the user chose by name must pass."""
    loader = Loader(index, config, device)
    slower = backends_by_speed(device)
    while fault := find_fault(loader, plan):
        failed = loader.config.backend
        problem = f"The {failed} backend FAILED its self-check: {fault}."
        if config.backend != "auto" or config.color == "dali" or failed == slower[-1]:
            raise UsageError(f"{problem} Choose another data.backend or data.color.")
        slower = [b for b in slower[slower.index(failed) + 1 :] if not why_unavailable(b, device)]
        notes = [*loader.notes, problem]
        loader = Loader(index, replace(config, backend=slower[0]), device)
        loader.notes = notes
    return loader
