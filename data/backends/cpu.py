"""The `cpu` backend: Pillow decodes, and torch resizes, in worker processes."""

import torch
from torch import Tensor

from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.sampling.sampler import Plan
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable, load_all


class CpuBackend(Backend[Tensor]):
    """The payload is the finished views."""

    def prepare(self, plan: Plan) -> Prepared[Tensor]:
        size = self.settings.image_size
        views = torch.empty((len(plan.ids), plan.views, size, size, 3), dtype=torch.uint8)
        unusable: list[Unusable] = []
        pictures = load_all(self.source, plan, lambda _, data: self.decode(data), unusable)
        for row, picture in enumerate(pictures):
            views[row] = self.crop_on_host(picture, plan, row)
        return Prepared(plan, views, unusable)

    def finish(self, prepared: Prepared[Tensor]) -> Tensor:
        return upload(prepared.payload, self.device)
