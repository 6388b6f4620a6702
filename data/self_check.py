"""A start-up check that compares a loader's views with those of the reference `cpu` backend.

The check runs on a few of the user's own images.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from mocofast.data.backends.encoded import EncodedBackend
from mocofast.data.config import AugmentConfig
from mocofast.data.loader import Loader, Views
from mocofast.data.sampling.sampler import Plan, Sampler
from mocofast.data.sampling.views import ViewGroup, suited_to
from mocofast.kernels.comparison import Fault, Gap, first_fault

_CHECKED_IMAGES = 8
# The limit, in levels of 255, allows for GPU decoders that upsample chroma differently. A swapped
# channel or a missed flip gives a far larger error.
_LARGEST_MEAN_ERROR = 4.0


def find_fault(loader: Loader, groups: tuple[ViewGroup, ...]) -> str | None:
    """Describe how the loader's views differ from the `cpu` backend's, or return None.

    A few of the dataset's images are loaded both ways. None means that the views agree.
    """
    samples = len(loader.source)
    groups = tuple(_with_every_operation(group, loader.settings.channels) for group in groups)
    few = Sampler(count=samples, batch_size=min(_CHECKED_IMAGES, samples), groups=groups)
    plan = few.plan(0)
    on_host = replace(loader.settings, device=torch.device("cpu"), backend="cpu", color="workers")
    expected = Loader(loader.source, on_host).load(plan)
    return first_fault(_gaps, loader, plan, expected)


def _gaps(loader: Loader, plan: Plan, expected: Views) -> Iterator[Gap]:
    if isinstance(loader.backend, EncodedBackend):
        # Real batches mix JPEGs with files that Pillow has decoded, and so must this one.
        prepared = loader.backend.prepare(plan, on_host=[0])
        is_jpeg = prepared.payload.is_jpeg
    else:
        prepared, is_jpeg = loader.backend.prepare(plan), np.zeros(len(plan.ids), bool)
    found = loader.finish(prepared)
    if prepared.decoder_error and not expected.unusable:
        raise Fault(f"it cannot decode sound files: {prepared.decoder_error}")

    for ours, wanted in zip(found.groups.values(), expected.groups.values(), strict=True):
        errors = (ours.cpu().float() - wanted).abs().flatten(1).mean(1).numpy()
        # JPEGs and the other files are averaged separately. Otherwise seven correct images would
        # hide one wrong image.
        for kind in filter(np.any, (is_jpeg, ~is_jpeg)):
            error = float(errors[kind].mean())
            yield Gap("average pixel", "levels of 255", error, _LARGEST_MEAN_ERROR)


def _with_every_operation(group: ViewGroup, channels: int) -> ViewGroup:
    """Return the group of views with a test recipe that uses every colour operation.

    Only the interpolation is kept from the run's own augmentation recipe.
    """
    recipe = AugmentConfig(second_solarize_p=0.5, interpolation=group.recipe.interpolation)
    return replace(group, recipe=suited_to(channels, recipe))
