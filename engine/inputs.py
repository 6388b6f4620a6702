"""The one place where samplers and loaders are built, for training and for every other command."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.data.backends.choice import LoaderSettings, choose_loader, slower_backend
from mocofast.data.band_statistics import mean_and_std, with_measured_range
from mocofast.data.cache.shared import SharedImages
from mocofast.data.config import BackendName, DataConfig
from mocofast.data.dataset import DatasetSource
from mocofast.data.images.reduced import OVERSAMPLING
from mocofast.data.index.cache import open_index
from mocofast.data.labels.groups import Groups
from mocofast.data.loader import Loader
from mocofast.data.sampling.order import window_size
from mocofast.data.sampling.resolution import Resolution
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sampling.views import ViewGroup, suited_to
from mocofast.data.self_check import find_fault
from mocofast.data.source import Source
from mocofast.data.transform import try_transform
from mocofast.engine.config import AnyConfig, Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.image_cache import Room, open_cache
from mocofast.engine.runtime.plan import Runtime

Images = Any  # A path or a URL, or a dataset from Python.
BAND_KEYS = "data.value_range", "augment.mean", "augment.std"
# The backend that is faster on a GPU comes first.
_CACHING_BACKENDS: tuple[BackendName, ...] = ("memory", "cpu")
_LARGEST_SMALL_IMAGE = 128  # Pixels per side.
_SMALL_IMAGES_MARGIN = 1.5  # Spare cache capacity, since the size is estimated from a sample.
# The shard cache holds the current window of the shuffled order and the next, plus room to evict.
_WINDOWS_CACHED = 2.3


def open_source(images: Images, config: DataConfig) -> Source:
    return (
        open_index(images, config)
        if isinstance(images, str | Path)
        else DatasetSource(images, config)
    )


def fitted_to(source: Source, config: Config) -> Config:
    return config.fitted(len(source), source.is_remote_shards)


def with_measured_bands(source: Source, config: Config, ranks: Ranks) -> Config:
    """Return the config with the value range, mean and std measured on images that are not RGB.

    Values that are already stated are kept. A config for three channels is returned unchanged.
    """

    def measure() -> dict[str, Any]:
        data = with_measured_range(source, config.data)
        values: dict[str, Any] = {"data.value_range": data.value_range}
        if unstated := [key for key in BAND_KEYS[1:] if key not in config.settled]:
            statistics = dict(zip(BAND_KEYS[1:], mean_and_std(source, data), strict=True))
            values |= {key: statistics[key] for key in unstated}
        return values

    return config if config.data.channels == 3 else config.derive(ranks.on_leader(measure))


def cache_notes(source: Source, config: Config, ranks: Ranks) -> list[str]:
    data = config.data
    if not (source.is_remote_shards and data.order == "shards" and data.streams):
        return []
    share = min(1, _WINDOWS_CACHED * window_size(len(source), data.streams) / len(source))
    # Each node then reads its own stretches of the shards, and caches only those.
    if data.streams % config.train.batch_size == 0:
        share *= int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) / ranks.size
    if (needed := share * source.shard_bytes / 1e9) <= data.cache_gb:
        return []
    return [
        f"data.cache_gb is {data.cache_gb:g}, and this order needs {needed:.2g}. Images will be "
        "fetched again, one by one. Raise data.cache_gb, or lower data.streams in a new run."
    ]


def view_groups(config: Config) -> tuple[ViewGroup, ...]:
    """Return the groups of views that pretraining makes of each image.

    Each group gives a number of crops, their resolution and their augmentation recipe.
    """
    recipe, groups = suited_to(config.data.channels, config.augment), []
    entries = config.moco.method.views.items()
    for (name, crops), size in zip(entries, config.crop_sizes(config.view_size), strict=True):
        least, most = crops.area or (recipe.min_area, 1.0)
        own = replace(recipe, min_area=least)
        groups.append(ViewGroup(name=name, count=crops.count, size=size, recipe=own, max_area=most))
    return tuple(groups)


def check_transform(config: Config) -> None:
    """Try the user's `augment.transform`, if any, at every resolution of the run's views."""
    if name := config.augment.transform:
        groups = (
            group for size in config.view_sizes for group in view_groups(config.at_size(size))
        )
        for size in sorted({group.size for group in groups}):
            try_transform(name, size, config.data.channels)


def make_sampler(
    config: AnyConfig,
    samples: int,
    ranks: Ranks,
    batch_size: int | None = None,
    groups: tuple[ViewGroup, ...] = (),
    partners: Groups | None = None,
) -> Sampler:
    """Return the sampler that chooses this rank's images and augmentations for each step.

    `groups` are the groups of views to make, by default those of pretraining. `partners` are the
    groups of related images, if there are any.
    """
    if not groups:
        assert isinstance(config, Config)
        groups = view_groups(config)
        partners = partners if config.moco.pairs_views else None
    return Sampler(
        count=samples,
        batch_size=batch_size or config.train.batch_size,
        groups=groups,
        partners=partners,
        seed=config.train.seed,
        order=config.data.order,
        streams=config.data.streams,
        epochs=math.ceil(config.train.epochs),
        rank=ranks.rank,
        ranks=ranks.size,
    )


def make_loader(
    source: Source, config: DataConfig, runtime: Runtime, groups: tuple[ViewGroup, ...] = ()
) -> Loader:
    """Return a loader that caches no decoded images, unless the config names the `memory` backend.

    `groups` are pretraining's groups of views. Without them, images are not downscaled before they
    are cropped.
    """
    settings, cache = _settings(config, runtime, groups), None
    if settings.backend == "memory":
        room = Room.measure(source, settings, runtime.ranks, config.memory_gb)
        room.require_enough_for_memory_backend(source, runtime.device)
        cache = open_cache(len(source), room.capacity("memory"), runtime.ranks)
    return _first_right_loader(source, config, runtime, groups, settings.backend, cache)


def open_loader(
    source: Source,
    config: Config,
    runtime: Runtime,
    step_bytes: int = 0,
    began_with: BackendName | None = None,
) -> Loader:
    """Return pretraining's loader, which decodes each image only once if they all fit in memory.

    `step_bytes` is the GPU memory of the run's largest step. `began_with` is the backend that the
    run used before it was resumed. It is kept, because the backends on a GPU round differently.
    """
    groups, ranks = view_groups(config), runtime.ranks
    settings = _settings(config.data, runtime, groups)
    room = Room.measure(source, settings, ranks, config.data.memory_gb, step_bytes)
    if settings.backend == "memory":
        room.require_enough_for_memory_backend(source, runtime.device)

    backend, is_reduced = settings.backend, settings.resolution is not None
    if settings.views_device.type == "cuda" and config.data.backend == "auto" and is_reduced:
        offered = [began_with] if began_with else filter(room.fits, _CACHING_BACKENDS)
        backend = next((each for each in offered if each in _CACHING_BACKENDS), backend)
    # Without a fixed resolution, the `cpu` backend decodes a JPEG at the size that its crops need.
    keeps_images = backend == "memory" or (backend == "cpu" and is_reduced and room.fits("cpu"))
    cache = open_cache(len(source), room.capacity(backend), ranks) if keeps_images else None
    loader = _first_right_loader(source, config.data, runtime, groups, backend, cache)
    loader.cache_summary = room.describe(loader)
    return loader


def keeping_small_images(
    loader: Loader, config: DataConfig, runtime: Runtime, others: list[Loader]
) -> Loader:
    """Return a replacement for a centre-crop `loader` that caches its decoded images, if small.

    Return `loader` itself if the images are large, if they do not fit beside the caches of the
    `others`, or if the config names a backend other than `cpu`.
    """
    source, ranks = loader.source, runtime.ranks
    if config.backend not in ("auto", "cpu"):
        return loader
    room = Room.measure(source, loader.settings, ranks, config.memory_gb)
    # Larger images are downscaled as they are decoded, which the cache would not reproduce.
    side = min(_LARGEST_SMALL_IMAGE, 2 * OVERSAMPLING * config.image_size)
    is_small = room.needed <= len(source) * config.channels * side**2
    taken = max(ranks.gather_objects(sum(each.cache.capacity for each in others if each.cache)))
    capacity = int(_SMALL_IMAGES_MARGIN * room.needed)
    if not is_small or taken + capacity > room.on_host:
        return loader
    cache = open_cache(len(source), capacity, ranks)
    return _first_right_loader(source, config, runtime, (), "cpu", cache)


def _settings(
    config: DataConfig, runtime: Runtime, groups: tuple[ViewGroup, ...]
) -> LoaderSettings:
    has_transform = any(group.recipe.transform for group in groups)
    settings = choose_loader(
        config, runtime.device, runtime.kernels, runtime.cpp_views, has_transform
    )
    if groups and config.oversampling:
        return replace(settings, resolution=Resolution(groups, config.oversampling))
    return settings


def _first_right_loader(
    source: Source,
    config: DataConfig,
    runtime: Runtime,
    groups: tuple[ViewGroup, ...],
    backend: BackendName,
    cache: SharedImages | None,
) -> Loader:
    """Return a loader with this `backend`, or with a slower one if it fails its self-check.

    The check runs only on a GPU. A failure raises `UsageError` if the user named the backend, or if
    there is no slower one.
    """
    automatic = _settings(config, runtime, groups)
    notes = automatic.notes if automatic.backend == backend else ()
    checked_groups = groups or (ViewGroup(size=config.image_size),)
    while True:
        settings = _settings(replace(config, backend=backend), runtime, groups)
        settings = replace(settings, notes=tuple(dict.fromkeys(notes + settings.notes)))
        loader = checked = Loader(source, settings, cache)
        if backend not in _CACHING_BACKENDS:
            # DALI and nvJPEG crop from whole images, so the check's reference must not downscale
            # them.
            checked = Loader(source, replace(settings, resolution=None))
        if runtime.device.type != "cuda" or not (fault := find_fault(checked, checked_groups)):
            return loader
        problem = f"The {backend} backend FAILED its self-check: {fault}."
        slower = "cpu" if backend == "memory" else slower_backend(backend, runtime.device)
        if slower is None or config.backend != "auto":
            raise UsageError(f"{problem} Choose another data.backend.")
        backend, notes = slower, (*notes, problem)
