"""The `memory` backend: a small dataset decoded once and kept on the device."""

import os
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from mocofast.data.backends.backend import (
    Backend,
    Prepared,
    crop_windows,
    interleaved_strides,
)
from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.images.errors import UnusableImage
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import chunked
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable, load_or_replace
from mocofast.errors import UsageError

_SHARE_OF_MEMORY = 0.25
_CHUNK = 128


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def room_for_pixels(device: torch.device) -> float:
    return _SHARE_OF_MEMORY * memory_of(device)


class MemoryBackend(Backend[Ints]):
    """All pictures lie in one flat buffer. The payload is the crop kernel's table of windows."""

    def __init__(self, source: Source, settings: LoaderSettings) -> None:
        super().__init__(source, settings)
        device = settings.device
        budget = room_for_pixels(device)
        chunks = chunked(len(source), _CHUNK)
        workers = settings.workers
        pixels, sizes, used = [], [], 0
        self._reasons: dict[int, str] = {}
        with closing(map_in_processes(self._decode_chunk, chunks, workers)) as decoded:
            for chunk_pixels, chunk_sizes, reasons in decoded:
                pixels.append(chunk_pixels.to(device, copy=True))
                sizes += chunk_sizes
                self._reasons |= reasons
                used += len(chunk_pixels)
                projected = used / len(sizes) * len(source)
                if projected > budget:
                    raise UsageError(
                        f"Decoded, {source.location} would take about {projected / 1e9:.1f} GB, "
                        f"and data.backend=memory may use {budget / 1e9:.1f} GB. "
                        "Use --data.backend auto."
                    )
        self._pixels, self._sizes = torch.cat(pixels), np.array(sizes)
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # The loader reads them on other streams.
        counts = settings.channels * self._sizes.prod(1)
        self._offsets = counts.cumsum() - counts

    def _decode_chunk(self, samples: range) -> tuple[Tensor, list[tuple[int, ...]], dict[int, str]]:
        pictures, reasons = [], {}
        for sample, data in zip(samples, self.source.wait_for(samples), strict=True):
            try:
                pictures.append(self.decode(data).pixels)
            except UnusableImage as error:
                pictures.append(np.zeros((1, 1, self.settings.channels), np.uint8))
                reasons[sample] = str(error)
        pixels = np.concatenate([picture.ravel() for picture in pictures])
        return torch.from_numpy(pixels), [picture.shape[:2] for picture in pictures], reasons

    def _if_usable(self, sample: int) -> int:
        if sample in self._reasons:
            raise UnusableImage(self._reasons[sample])
        return sample

    def prepare(self, plan: Plan) -> Prepared[Ints]:
        unusable: list[Unusable] = []
        ids = [
            load_or_replace(self.source, i, self._if_usable, unusable) for i in plan.ids.tolist()
        ]
        boxes = plan.crops.boxes(slice(None), self._sizes[ids])
        strides = interleaved_strides(self._sizes[ids], self.settings.channels)
        windows = crop_windows(boxes, self._offsets[ids], strides)
        return Prepared(plan, windows, unusable)

    def finish(self, prepared: Prepared[Ints]) -> list[Tensor]:
        windows, groups = upload(prepared.payload, self.device), prepared.plan.groups
        return self.crop(self._pixels, windows, groups, self.settings.channels)
