"""Sizing the in-memory cache of decoded images, and sharing it among the ranks of a node."""

import os
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mocofast.base.errors import UsageError
from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.backends.cpu import CpuBackend
from mocofast.data.cache.room import DEVICE_SHARE, memory_of, room_on_gpu, room_on_host
from mocofast.data.cache.shared import TABLE_BYTES_AN_IMAGE, SharedImages
from mocofast.data.images.errors import UnusableImage
from mocofast.data.loader import Loader
from mocofast.data.parallel.workers import available_cores, map_in_threads
from mocofast.data.sampling.order import random_order
from mocofast.data.source import Source
from mocofast.engine.distributed.ranks import Ranks

_MOST_MEASURED, _FEWEST_MEASURED, _SECONDS_TO_MEASURE = 32, 8, 2.0
# The dataset's decoded size is estimated from a sample, so the cache needs spare capacity. Host
# memory is taken only as the cache fills, so its margin can be wide. GPU memory is taken at once.
_HOST_MARGIN, _GPU_MARGIN, _LEAST_MARGIN = 4.0, 1.5, 32 << 20


class Room(NamedTuple):
    """The bytes needed to cache the decoded dataset, and the bytes that every rank can spare."""

    needed: int
    on_host: int
    on_gpu: int | None  # None for a run on a CPU.

    @classmethod
    def measure(
        cls,
        source: Source,
        settings: LoaderSettings,
        ranks: Ranks,
        most_gb: float | None,
        step_bytes: int = 0,
    ) -> "Room":
        needed = ranks.on_leader(lambda: _decoded_bytes(source, settings))
        on_host = min(ranks.gather_objects(room_on_host(most_gb)))
        if ranks.device.type != "cuda":
            return cls(needed, on_host, None)
        return cls(
            needed, on_host, min(ranks.gather_objects(room_on_gpu(ranks.device, step_bytes)))
        )

    def offered_to(self, backend: str) -> int:
        """Return the bytes available for this loader backend's cache of decoded images.

        On a GPU, the `memory` backend fills the GPU's copy from the host's, so it needs room in
        both.
        """
        is_mirrored = backend == "memory" and self.on_gpu is not None
        return min(self.on_host, self.on_gpu or 0) if is_mirrored else self.on_host

    def fits(self, backend: str) -> bool:
        return self.needed <= self.offered_to(backend)

    def capacity(self, backend: str) -> int:
        margin = _GPU_MARGIN if backend == "memory" and self.on_gpu is not None else _HOST_MARGIN
        return min(self.offered_to(backend), int(margin * self.needed) + _LEAST_MARGIN)

    def require_enough_for_memory_backend(self, source: Source, device: torch.device) -> None:
        """Raise `UsageError` if the decoded dataset is too large for `data.backend=memory`.

        Memory that is only temporarily in use causes no error, since the backend can work with a
        smaller cache.
        """
        most = max(self.offered_to("memory"), DEVICE_SHARE * memory_of(device))
        if self.needed > most:
            raise UsageError(
                f"Decoded, {source.location} would take about {_amount(self.needed)}, and "
                f"data.backend=memory may use {_amount(most)}. Use --data.backend auto."
            )

    def describe(self, loader: Loader) -> str:
        """Return a line that says which decoded images the loader caches, or why it caches none."""
        backend, needed = loader.settings.backend, f"about {_amount(self.needed)}"
        place = "the node's memory"
        if backend == "memory" and self.on_gpu is not None:
            place += " and in each GPU's"
        if loader.cache and self.fits(backend):
            return f"each image is decoded once, and kept in {place}: {needed}"
        if loader.cache:
            return f"{_amount(loader.cache.capacity)} of {needed} of decoded images stay in {place}"
        if not self.fits("cpu"):
            why = f"they would take {needed}, and there is room for {_amount(self.on_host)}"
        elif loader.settings.resolution is None:
            why = "this run has no data.oversampling"
        elif backend in ("dali", "nvjpeg"):
            why = f"the {backend} backend keeps none"
        else:
            why = "the system refused the shared memory"
        return f"none, so images are decoded in every epoch: {why}"


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def open_cache(images: int, capacity: int, ranks: Ranks) -> SharedImages | None:
    """Return a shared-memory cache of decoded images, which all ranks of this node use.

    The first rank of each node creates it, and the node's other ranks open it. Return None if the
    system refuses the memory, as it does under a low `ulimit -v`.
    """
    nodes = ranks.gather_objects(_node())
    first, cache = nodes.index(nodes[ranks.rank]), None
    if ranks.rank == first:
        with suppress(OSError):
            cache = SharedImages.create(images, capacity)
    address = ranks.gather_objects(cache and cache.address)[first]
    if address and cache is None:
        with suppress(OSError):
            cache = SharedImages.open(address)
    # This is a barrier: the first rank must keep the cache open until the others have joined it.
    ranks.gather_objects(None)
    return cache


def _node() -> tuple[str, int]:
    """Return an ID of this process's machine and container, to tell which ranks can share memory.

    Ranks in different containers cannot open each other's files, so each container counts as a
    node.
    """
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino


def _decoded_bytes(source: Source, settings: LoaderSettings) -> int:
    """Estimate the bytes needed to cache the decoded dataset, from a few randomly chosen images."""
    backend, count = CpuBackend(source, settings), len(source)

    def size_of(data: bytes | UnusableImage) -> int:
        with suppress(UnusableImage):
            return backend.reduced_picture(data).nbytes
        return 0

    samples = random_order(np.arange(min(count, _MOST_MEASURED)), count, seed=0, epoch=0)
    files, sizes = source.wait_for(samples.tolist()), []
    deadline = time.monotonic() + _SECONDS_TO_MEASURE
    with closing(map_in_threads(size_of, files, min(4, available_cores()))) as measured:
        for size in measured:
            sizes.append(size)
            if len(sizes) >= _FEWEST_MEASURED and time.monotonic() > deadline:
                break
    return int(count * (np.mean(sizes) + TABLE_BYTES_AN_IMAGE))
