"""The one place where samplers and loaders are built, for training and for every other command."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mocofast.data.backends.choice import choose_loader, slower_backend
from mocofast.data.band_statistics import mean_and_std, with_measured_range
from mocofast.data.config import DataConfig
from mocofast.data.dataset import DatasetSource
from mocofast.data.groups import Groups
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.order import window_size
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sampling.views import ViewGroup, suited_to
from mocofast.data.self_check import find_fault
from mocofast.data.source import Source
from mocofast.engine.config import AnyConfig, Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.plan import Runtime
from mocofast.errors import UsageError

Images = Any  # A path or a URL, or a dataset from Python.
BAND_KEYS = "data.value_range", "augment.mean", "augment.std"
_WINDOWS_CACHED = 2.3  # The current one and the next, and room to evict in.


def open_source(images: Images, config: DataConfig) -> Source:
    return (
        open_index(images, config)
        if isinstance(images, str | Path)
        else DatasetSource(images, config)
    )


def fitted_to(source: Source, config: Config) -> Config:
    return config.fitted(len(source), source.is_remote_shards)


def with_measured_bands(source: Source, config: Config, ranks: Ranks) -> Config:
    """Images that are not RGB get the range and the normalisation that nobody has stated."""

    def measure() -> dict[str, Any]:
        data = with_measured_range(source, config.data)
        values: dict[str, Any] = {"data.value_range": data.value_range}
        if unstated := [key for key in BAND_KEYS[1:] if key not in config.named]:
            statistics = dict(zip(BAND_KEYS[1:], mean_and_std(source, data), strict=True))
            values |= {key: statistics[key] for key in unstated}
        return values

    return config if config.data.channels == 3 else config.override(ranks.on_leader(measure))


def cache_notes(source: Source, config: Config, ranks: Ranks) -> list[str]:
    data = config.data
    if not (source.is_remote_shards and data.order == "shards" and data.streams):
        return []
    share = min(1, _WINDOWS_CACHED * window_size(len(source), data.streams) / len(source))
    if data.streams % config.train.batch_size == 0:  # Each node then has runs of its own.
        share *= int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)) / ranks.size
    if (needed := share * source.shard_bytes / 1e9) <= data.cache_gb:
        return []
    return [
        f"data.cache_gb is {data.cache_gb:g}, and this order needs {needed:.2g}. Images will be "
        "fetched again, one by one. Raise it, or lower data.streams in a new run."
    ]


def view_groups(config: Config) -> tuple[ViewGroup, ...]:
    """What a step of pretraining takes of each image."""
    recipe = suited_to(config.data.channels, config.augment)
    return (ViewGroup(size=config.view_size, recipe=recipe),)


def make_sampler(
    config: AnyConfig,
    samples: int,
    ranks: Ranks,
    batch_size: int | None = None,
    groups: tuple[ViewGroup, ...] = (),
    partners: Groups | None = None,
) -> Sampler:
    """By default, of pretraining's views."""
    if not groups:
        assert isinstance(config, Config)
        groups = view_groups(config)
    return Sampler(
        count=samples,
        batch_size=batch_size or config.train.batch_size,
        groups=groups,
        partners=partners,
        seed=config.train.seed,
        order=config.data.order,
        streams=config.data.streams,
        epochs=config.train.epochs,
        rank=ranks.rank,
        ranks=ranks.size,
    )


def make_loader(
    source: Source, config: DataConfig, runtime: Runtime, groups: tuple[ViewGroup, ...] = ()
) -> Loader:
    """On a GPU, the fastest that passes its check. One that the user chose by name must pass.

    The check is on views of these `groups`, or else on plain ones.
    """
    device, groups = runtime.device, groups or (ViewGroup(size=config.image_size),)
    settings = choose_loader(config, device, runtime.kernels, runtime.cpp_views)
    loader = Loader(source, settings)
    while device.type == "cuda" and (fault := find_fault(loader, groups)):
        problem = f"The {settings.backend} backend FAILED its self-check: {fault}."
        chosen_by_name = config.backend != "auto" or config.color == "dali"
        slower = slower_backend(settings.backend, device)
        if chosen_by_name or slower is None:
            raise UsageError(f"{problem} Choose another data.backend or data.color.")
        notes = (*settings.notes, problem)
        settings = choose_loader(
            replace(config, backend=slower), device, runtime.kernels, runtime.cpp_views
        )
        settings = replace(settings, notes=notes)
        loader = Loader(source, settings)
    return loader


def open_loader(source: Source, config: Config, runtime: Runtime) -> tuple[Loader, Config]:
    """For pretraining. A preset's `memory` backend gives way if the dataset does not fit there."""
    try:
        return make_loader(source, config.data, runtime, view_groups(config)), config
    except UsageError:
        if config.data.backend != "memory" or "data.backend" in config.named:
            raise
    return open_loader(source, config.override({"data.backend": "auto"}), runtime)
