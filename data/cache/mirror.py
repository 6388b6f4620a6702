"""A GPU's copy of the shared cache of decoded images, with each image at the same offset."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mocofast.data.cache.shared import SharedImages
from mocofast.data.randomness import Ints


class DeviceMirror:
    """A GPU's copy of the decoded-image cache. Each image is uploaded when it is first needed."""

    def __init__(self, cache: SharedImages, channels: int, device: torch.device) -> None:
        self._cache, self._channels = cache, channels
        self._pixels = torch.empty(cache.capacity, dtype=torch.uint8, device=device)
        # Wait, since torch may have reused memory that earlier work on this stream still uses.
        torch.cuda.current_stream().synchronize()
        self._uploaded: set[int] = set()  # The offsets of the images that are on the GPU.
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, places: Ints) -> Iterator[Tensor]:
        """Upload any of these images that the GPU lacks, and yield the GPU's whole pixel buffer.

        `places` has each image's offset, height and width. Each loader thread has its own CUDA
        stream. So the threads hold a lock here, and each waits for its stream before it leaves, so
        that none reads an image that another has yet to upload.
        """
        with self._lock:
            for offset, height, width in places.tolist():
                if offset not in self._uploaded:
                    span = slice(offset, offset + height * width * self._channels)
                    self._pixels[span].copy_(self._cache.pixels[span], non_blocking=True)
                    self._uploaded.add(offset)
            yield self._pixels
            torch.cuda.current_stream().synchronize()
