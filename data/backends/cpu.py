"""The `cpu` backend: worker processes decode with Pillow, and crop and resize on the CPU."""

import numpy as np
import torch
from torch import Tensor

from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.decode import Pixels
from mocofast.data.sampling.sampler import Plan
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable, load_all


class CpuBackend(Backend[list[Tensor]]):
    """A backend that decodes and crops in `prepare`, so that `finish` only uploads the views."""

    def prepare(self, plan: Plan) -> Prepared[list[Tensor]]:
        images, channels = len(plan.ids), self.settings.channels
        groups = [
            torch.empty((images, group.count, group.size, group.size, channels), dtype=torch.uint8)
            for group in plan.groups
        ]
        unusable: list[Unusable] = []

        def store(rows: int | Tensor, cut: list[Tensor]) -> None:
            for views, of_rows in zip(groups, cut, strict=True):
                views[rows] = of_rows

        def cut_file(row: int, data: bytes) -> None:
            store(row, self.views_on_host(data, plan, row))

        def cut_uncached(row: int, pixels: Pixels) -> None:
            store(row, self.views_of_picture(pixels, plan, row))

        if self.cache is None:
            list(load_all(self.source, plan, cut_file, unusable))
            return Prepared(plan, groups, unusable)
        places = self.load_into_cache(plan, unusable, cut_uncached)
        if len(rows := np.flatnonzero(places[:, 1])):
            windows = torch.from_numpy(self.windows_at(places[rows], plan, rows))
            cut = self.crop(self.cache.pixels, windows, plan.groups, channels, in_worker=True)
            if len(rows) == images:
                return Prepared(plan, cut, unusable)
            store(torch.from_numpy(rows), cut)
        return Prepared(plan, groups, unusable)

    def finish(self, prepared: Prepared[list[Tensor]]) -> list[Tensor]:
        return [upload(views, self.device) for views in prepared.payload]
