"""A GPU's copy of the shared cache, with each image at the same offset."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mocofast.data.cache.shared import SharedImages
from mocofast.data.randomness import Ints


class DeviceMirror:
    """An image is uploaded when a batch first needs it."""

    def __init__(self, cache: SharedImages, channels: int, device: torch.device) -> None:
        self._cache, self._channels = cache, channels
        self._pixels = torch.empty(cache.capacity, dtype=torch.uint8, device=device)
        # torch may have reused memory that is still at work on this stream.
        torch.cuda.current_stream().synchronize()
        self._uploaded: set[int] = set()  # The images' offsets.
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, places: Ints) -> Iterator[Tensor]:
        """Yield the device's pixels, with the images at these offsets, heights and widths in place.

        The loader's threads have a stream each. They take turns here, and each waits for its own
        work, so that none reads an image that another has yet to upload.
        """
        with self._lock:
            for offset, height, width in places.tolist():
                if offset not in self._uploaded:
                    span = slice(offset, offset + height * width * self._channels)
                    self._pixels[span].copy_(self._cache.pixels[span], non_blocking=True)
                    self._uploaded.add(offset)
            yield self._pixels
            torch.cuda.current_stream().synchronize()
