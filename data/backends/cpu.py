"""The `cpu` backend: Pillow decodes, and the host resizes, in worker processes."""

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
        loaded = load_all(
            self.source, plan, lambda row, data: self.views_on_host(data, plan, row), unusable
        )
        for row, of_image in enumerate(loaded):
            for views, cut in zip(groups, of_image, strict=True):
                views[row] = cut
        return Prepared(plan, groups, unusable)

    def finish(self, prepared: Prepared[list[Tensor]]) -> list[Tensor]:
        return [upload(views, self.device) for views in prepared.payload]
