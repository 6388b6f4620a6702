"""The way to get a loader. On a GPU it is first checked, on the user's own images."""

from dataclasses import replace

import numpy as np
import torch

from mocofast.data.backends.choice import backends_by_speed, why_unavailable
from mocofast.data.backends.encoded import EncodedBackend
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Plan, Sampler
from mocofast.data.sources.index import Index
from mocofast.errors import UsageError
from mocofast.kernels.dispatch import triton_for

_CHECKED_IMAGES = 8
# GPU decoders upsample chroma in their own way. A swapped channel or a missed flip is far above.
_LARGEST_MEAN_ERROR = 4.0


def open_loader(index: Index, config: DataConfig, device: torch.device) -> Loader:
    """The first loader that passes. One that the user chose by name must pass."""
    loader = Loader(index, config, device)
    if device.type != "cuda":
        return loader

    count = min(_CHECKED_IMAGES, len(index))
    plan = Sampler(count=len(index), batch_size=count, augment=AugmentConfig()).plan(0)
    usable = [name for name in backends_by_speed(device) if not why_unavailable(name, device)]
    while fault := find_fault(loader, plan):
        failed = loader.config.backend
        problem = f"The {failed} backend FAILED its self-check: {fault}."
        if config.backend != "auto" or config.color == "dali" or failed == usable[-1]:
            raise UsageError(f"{problem} Choose another data.backend or data.color.")
        notes = [*loader.notes, problem]
        loader = Loader(index, replace(config, backend=usable[usable.index(failed) + 1]), device)
        loader.notes = notes
    return loader


def find_fault(loader: Loader, plan: Plan) -> str | None:
    """How the loader's views differ from those of the `cpu` backend, if they do."""
    backend = loader.backend
    on_host = replace(loader.config, backend="cpu", color="auto")
    with triton_for([]):
        expected = Loader(backend.index, on_host, torch.device("cpu")).load(plan)
    try:
        if isinstance(backend, EncodedBackend):
            # Real batches mix JPEGs with files that Pillow has decoded, and so must this one.
            prepared = backend.prepare(plan, on_host=[0])
            is_jpeg = prepared.payload.is_jpeg
        else:
            prepared, is_jpeg = backend.prepare(plan), np.zeros(len(plan.ids), bool)
        pixels = loader.finish(prepared).pixels.cpu()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Drivers and decoders fail in many ways, with one remedy.
        return f"{type(error).__name__}: {error}"
    if prepared.decoder_error and not expected.unusable:
        return f"it cannot decode sound files: {prepared.decoder_error}"

    errors = (pixels.float() - expected.pixels.float()).abs().flatten(1).mean(1).numpy()
    # Each kind on its own, or seven right images would hide a wrong one.
    worst = max(errors[kind].mean() for kind in (is_jpeg, ~is_jpeg) if kind.any())
    return None if worst <= _LARGEST_MEAN_ERROR else f"its views differ by a mean {worst:.1f}/255"
