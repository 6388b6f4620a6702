"""Resolving the automatic defaults of `data.backend`, `data.color` and `data.workers`."""

from dataclasses import dataclass, replace
from importlib import import_module
from itertools import pairwise
from typing import Literal

import torch
from packaging.version import Version

from mocofast.base.errors import UsageError
from mocofast.data.config import BackendName, DataConfig, Ranges
from mocofast.data.parallel.workers import available_cores
from mocofast.data.sampling.resolution import Resolution
from mocofast.kernels.host.self_check import why_views_cannot_run_in_cpp

_MOST_WORKERS = 16
_OLDEST_DALI = Version("2.2")  # The first version whose decoder has `adjust_orientation`.
_INSTALL_DALI = "install mocofast[dali-cuda13] or [dali-cuda12]"

# Where jitter, greyscale and blur run: in the worker processes, or as one kernel after them.
ColorPlace = Literal["workers", "fused"]


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """Performance settings of DALI's JPEG decoder.

    The fastest values depend on the GPU, the CPU cores and the images.
    """

    hardware_share: float = 0.65  # The fraction of the JPEGs that the GPU's hardware decoder gets.
    threads: int = 8  # CPU threads in each DALI pipeline, capped at the available cores.
    only_the_crops: bool = False  # Decode only the region that an image's crops cover.

    def __post_init__(self) -> None:
        """Raise ValueError for a value that is out of range, since it may have come from a file."""
        if not (0 <= self.hardware_share <= 1 and self.threads in range(1, 1025)):
            raise ValueError(f"no such decoder settings: {self}")

    def describe(self) -> str:
        region = "only the crops' region" if self.only_the_crops else "whole images"
        return f"{self.hardware_share:.0%} in hardware, {self.threads} threads, {region}"


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    device: torch.device
    backend: BackendName
    color: ColorPlace
    workers: int
    max_pixels: int
    value_range: Ranges | None = None
    channels: int = 3
    first_channel: bool = False  # Whether `data.tiff_channels` is `first`.
    # How far images are downscaled before cropping, if at all.
    resolution: Resolution | None = None
    decoder: DecoderSettings = DecoderSettings()
    kernels: frozenset[str] = frozenset()  # The names of the kernels that run in Triton.
    in_cpp: bool = False  # Whether crops and colour changes on the CPU use the C++ kernel.
    notes: tuple[str, ...] = ()  # Messages that tell the user why a faster path is not used.

    @property
    def views_device(self) -> torch.device:
        """The device on which views are cropped and coloured. Workers cannot use a GPU."""
        return torch.device("cpu") if self.color == "workers" else self.device

    def runs_in_triton(self, kernel: str) -> bool:
        # If the workers change the colours, they also crop, and Triton cannot run after a fork.
        return kernel in self.kernels and self.color != "workers"

    def describe(self) -> str:
        color = "in the workers" if self.color == "workers" else self.color
        decoder = f" ({self.decoder.describe()})" if self.backend == "dali" else ""
        return f"{self.backend}{decoder}, colour {color}, {self.workers} workers"


def choose_loader(
    config: DataConfig,
    device: torch.device,
    kernels: frozenset[str] = frozenset(),
    cpp: bool = True,
    has_transform: bool = False,
) -> LoaderSettings:
    """Return the loader's settings for this device, with every `auto` in the config resolved.

    On a CPU, the workers by default do all of the augmentation. They also do so on a GPU machine if
    `has_transform` is set, because the user's transform runs on the CPU, after the built-in colour
    changes.
    """
    in_workers = config.color == "auto" and (has_transform or device.type != "cuda")
    if in_workers and device.type == "cuda" and config.backend in ("auto", "memory"):
        config = replace(config, backend="cpu")  # This backend caches decoded images on the host.
    backend, notes = _choose_backend(config, device)
    in_workers &= backend in ("cpu", "memory")
    if has_transform and not in_workers:
        notes.append(
            "augment.transform runs in the training process, one view at a time, which is slow. "
            "With --data.backend auto --data.color auto, the workers share that work."
        )
    if why := cpp and why_views_cannot_run_in_cpp():
        notes.append(f"The C++ kernel `views` is not used: {why}. A slower path runs in its place.")
    return LoaderSettings(
        device=device,
        backend=backend,
        color="workers" if in_workers else "fused",
        workers=_choose_workers(config, backend, device),
        max_pixels=config.max_pixels,
        value_range=config.value_range,
        channels=config.channels,
        first_channel=config.first_channel,
        kernels=kernels,
        in_cpp=cpp and not why,
        notes=tuple(notes),
    )


def validate_backend(config: DataConfig, device: torch.device) -> None:
    """Raise UsageError if the config asks for a backend that cannot run here."""
    wanted = config.backend
    if not _has_jpegs(config) and wanted in ("dali", "nvjpeg"):
        raise UsageError(
            f"The {wanted} backend decodes JPEGs, and no JPEG has {config.channels} bands. "
            "Use --data.backend auto."
        )
    if reason := why_unavailable(wanted, device):
        raise UsageError(
            f"The {wanted} backend is unavailable: {reason}. Or use --data.backend auto."
        )


def why_unavailable(backend: str, device: torch.device) -> str | None:
    if backend == "nvjpeg" and device.type != "cuda":
        return "it needs a CUDA GPU"
    if backend == "dali":
        try:
            version = import_module("nvidia.dali").__version__
        except ImportError as error:
            return f"DALI does not import ({error}); {_INSTALL_DALI}"
        if Version(version) < _OLDEST_DALI:
            return f"DALI {version} is older than {_OLDEST_DALI}; {_INSTALL_DALI}"
    return None


def backends_by_speed(device: torch.device) -> list[BackendName]:
    """Return the backends that `auto` tries on this device, fastest first.

    On a CPU, `cpu` comes first because it can cache the decoded images.
    """
    return ["dali", "nvjpeg", "cpu"] if device.type == "cuda" else ["cpu", "dali"]


def slower_backend(backend: BackendName, device: torch.device) -> BackendName | None:
    """Return the next slower backend that is available as a fallback, or None if there is none."""
    usable = [name for name in backends_by_speed(device) if not why_unavailable(name, device)]
    return dict(pairwise(usable)).get(backend)


def _has_jpegs(config: DataConfig) -> bool:
    return config.channels in (1, 3)


def _choose_backend(config: DataConfig, device: torch.device) -> tuple[BackendName, list[str]]:
    validate_backend(config, device)
    if config.backend != "auto":
        return config.backend, []
    if not _has_jpegs(config):
        return "cpu", []
    notes = []
    for backend in backends_by_speed(device):  # `cpu` is always available.
        reason = why_unavailable(backend, device)
        if reason is None:
            break
        notes.append(f"The {backend} backend is unavailable: {reason}.")
    return backend, notes


def _choose_workers(config: DataConfig, backend: BackendName, device: torch.device) -> int:
    if config.workers is not None:
        return config.workers
    if backend in ("cpu", "memory") and device.type == "cuda":
        return workers_beside_a_gpu()
    # Otherwise the workers share the cores with the decoder's threads, or with the model.
    return min(_MOST_WORKERS, max(1, available_cores() // 2))


def workers_beside_a_gpu() -> int:
    """Return the default worker count for a backend that decodes on the CPU while a GPU trains.

    The workers then have the cores to themselves, so each core gets one, up to a limit.
    """
    return min(_MOST_WORKERS, available_cores())
