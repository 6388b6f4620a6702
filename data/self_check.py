"""A few views from a loader against the `cpu` backend's, on the user's own images."""

from dataclasses import replace

import numpy as np
import torch

from mocofast.data.backends.encoded import EncodedBackend
from mocofast.data.config import AugmentConfig
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sampling.views import ViewGroup, suited_to

_CHECKED_IMAGES = 8
# GPU decoders upsample chroma in their own way. A swapped channel or a missed flip is far above.
_LARGEST_MEAN_ERROR = 4.0


def find_fault(loader: Loader, groups: tuple[ViewGroup, ...]) -> str | None:
    """How the loader's views differ from those of the `cpu` backend, if they do."""
    backend, samples = loader.backend, len(loader.source)
    groups = tuple(_with_every_operation(group, loader.settings.channels) for group in groups)
    few = Sampler(count=samples, batch_size=min(_CHECKED_IMAGES, samples), groups=groups)
    plan = few.plan(0)
    on_host = replace(loader.settings, device=torch.device("cpu"), backend="cpu", color="workers")
    expected = Loader(loader.source, on_host).load(plan)
    try:
        if isinstance(backend, EncodedBackend):
            # Real batches mix JPEGs with files that Pillow has decoded, and so must this one.
            prepared = backend.prepare(plan, on_host=[0])
            is_jpeg = prepared.payload.is_jpeg
        else:
            prepared, is_jpeg = backend.prepare(plan), np.zeros(len(plan.ids), bool)
        found = [pixels.cpu() for pixels in loader.finish(prepared).groups.values()]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Drivers and decoders fail in many ways, with one remedy.
        return f"{type(error).__name__}: {error}"
    if prepared.decoder_error and not expected.unusable:
        return f"it cannot decode sound files: {prepared.decoder_error}"

    pairs = zip(found, expected.groups.values(), strict=True)
    errors = [(ours.float() - wanted).abs().flatten(1).mean(1).numpy() for ours, wanted in pairs]
    # Each kind on its own, or seven right images would hide a wrong one.
    worst = max(each[kind].mean() for each in errors for kind in (is_jpeg, ~is_jpeg) if kind.any())
    return None if worst <= _LARGEST_MEAN_ERROR else f"its views differ by a mean {worst:.1f}/255"


def _with_every_operation(group: ViewGroup, channels: int) -> ViewGroup:
    """Whatever the run's own recipe."""
    recipe = AugmentConfig(second_solarize_p=0.5, interpolation=group.recipe.interpolation)
    return replace(group, recipe=suited_to(channels, recipe))
