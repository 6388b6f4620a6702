"""The `cpu` backend: Pillow decodes, and torch resizes, in worker processes."""

import torch
from torch import Tensor

from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.sampling.sampler import Plan
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable, load_all


class CpuBackend(Backend[list[Tensor]]):
    """The payload is the finished views."""

    def prepare(self, plan: Plan) -> Prepared[list[Tensor]]:
        images, channels = len(plan.ids), self.settings.channels
        groups = [
            torch.empty((images, group.count, group.size, group.size, channels), dtype=torch.uint8)
            for group in plan.groups
        ]
        unusable: list[Unusable] = []
        pictures = load_all(self.source, plan, lambda _, data: self.decode(data), unusable)
        for row, picture in enumerate(pictures):
            for views, cut in zip(groups, self.crop_on_host(picture, plan, row), strict=True):
                views[row] = cut
        return Prepared(plan, groups, unusable)

    def finish(self, prepared: Prepared[list[Tensor]]) -> list[Tensor]:
        return [upload(views, self.device) for views in prepared.payload]
