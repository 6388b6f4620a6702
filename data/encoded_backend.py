"""What the `dali` and `nvjpeg` backends share: screening files, and surviving a failed batch."""

from abc import abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mocofast.data.backend import Backend, Prepared
from mocofast.data.decode import decode, plain_jpeg_size
from mocofast.data.randomness import Ints
from mocofast.data.sampler import Plan
from mocofast.data.unusable import Unusable, load_or_replace


class EncodedBatch(NamedTuple):
    """Files back to back. Each is a plain JPEG, or a PPM of views that the host has cut already."""

    data: Tensor
    lengths: list[int]
    is_jpeg: NDArray[np.bool_]
    sizes: Ints
    boxes: Ints

    def files(self) -> list[Tensor]:
        return list(self.data.split(self.lengths))


class EncodedBackend(Backend[EncodedBatch]):
    @abstractmethod
    def decode_batch(self, batch: EncodedBatch, plan: Plan) -> Tensor:
        """Raises RuntimeError if any file defeats the decoder."""

    def prepare(self, plan: Plan, trust_headers: bool = True) -> Prepared[EncodedBatch]:
        unusable: list[Unusable] = []
        screened = [
            load_or_replace(
                self.index, sample, partial(self._screen, plan, row, trust_headers), unusable
            )
            for row, sample in enumerate(plan.ids.tolist())
        ]
        files, flags, shapes = zip(*screened, strict=True)
        is_jpeg, sizes, side = np.array(flags), np.array(shapes), self.config.image_size
        boxes = plan.crops.boxes(slice(None), sizes)
        boxes[~is_jpeg] = [[view * side, 0, side, side, 0] for view in range(plan.views)]
        data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
        batch = EncodedBatch(data, [len(file) for file in files], is_jpeg, sizes, boxes)
        return Prepared(plan, batch, unusable)

    def _screen(
        self, plan: Plan, row: int, trust_headers: bool, sample: int
    ) -> tuple[bytes, bool, tuple[int, int]]:
        data, limit, side = self.index.read(sample), self.config.max_pixels, self.config.image_size
        if trust_headers and (size := plain_jpeg_size(data, limit)):
            return data, True, size
        views = self.crop_on_host(decode(data, limit), plan, row)
        header = f"P6 {side} {plan.views * side} 255\n".encode()
        return header + views.numpy().tobytes(), False, (plan.views * side, side)

    def finish(self, prepared: Prepared[EncodedBatch]) -> Tensor:
        try:
            return self.decode_batch(prepared.payload, prepared.plan)
        except RuntimeError:
            # One file fails the whole batch. Pillow finds it; any other fault is raised again.
            repaired = self.prepare(prepared.plan, trust_headers=False)
            prepared.unusable = repaired.unusable
            return self.decode_batch(repaired.payload, prepared.plan)
