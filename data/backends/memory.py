"""The `memory` backend: workers decode each image once, and the device caches and crops it."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.cache.mirror import DeviceMirror
from mocofast.data.cache.shared import SharedImages
from mocofast.data.decode import Pixels
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable


class Located(NamedTuple):
    """The locations of a batch's decoded images, and the crops to take from them.

    Each image is in the shared cache, or in the `overflow` buffer if the cache had no room for it.
    """

    is_cached: np.ndarray
    places: Ints  # [images, 3]: offset, height and width
    windows: Ints  # The crop kernel's table, from `crop_windows`.
    overflow: Pixels


class MemoryBackend(Backend[Located]):
    def __init__(
        self, source: Source, settings: LoaderSettings, cache: SharedImages | None = None
    ) -> None:
        cache = cache or SharedImages.create(len(source), capacity=0)
        super().__init__(source, settings, cache)
        self._shared_pixels, self._mirror = cache.pixels, None
        if self.device.type == "cuda":
            self._mirror = DeviceMirror(cache, settings.channels, self.device)

    def prepare(self, plan: Plan) -> Prepared[Located]:
        unusable: list[Unusable] = []
        uncached: dict[int, Pixels] = {}
        places = self.load_into_cache(plan, unusable, uncached.__setitem__)
        is_cached, offset = places[:, 1] > 0, 0
        for row, pixels in uncached.items():
            places[row] = offset, *pixels.shape[:2]
            offset += pixels.size
        overflow = np.concatenate([np.empty(0, np.uint8), *map(np.ravel, uncached.values())])
        windows = self.windows_at(places, plan, slice(None))
        return Prepared(plan, Located(is_cached, places, windows, overflow), unusable)

    def finish(self, prepared: Prepared[Located]) -> list[Tensor]:
        is_cached, places, windows, overflow = prepared.payload

        def crop(pixels: Tensor, rows: np.ndarray) -> list[Tensor]:
            table = upload(windows[rows], self.device)
            return self.crop(pixels, table, prepared.plan.groups, self.settings.channels)

        parts = []
        if is_cached.any():
            mirror, on_host = self._mirror, nullcontext(self._shared_pixels)
            with mirror.holding(places[is_cached]) if mirror else on_host as pixels:
                parts.append(crop(pixels, is_cached))
        if not is_cached.all():
            parts.append(crop(upload(overflow, self.device), ~is_cached))
        if len(parts) == 1:
            return parts[0]
        order = upload(np.argsort(np.argsort(~is_cached, kind="stable")), self.device)
        return [torch.cat(views)[order] for views in zip(*parts, strict=True)]
