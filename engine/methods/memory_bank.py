"""The memory bank: one stored vector per image supplies both its key and the negatives."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.methods.mechanism import (
    Contrast,
    Mechanism,
    random_unit_vectors,
    require_room,
    write_rows_,
)
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch

_PRIME = 2**31 - 1


class MemoryBank(Mechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        require_room("A memory bank", samples, config, runtime, remedy="Use --moco.mechanism moco")
        super().__init__(encoder, config, runtime, samples)
        self.negatives = config.moco.queue_size
        bank = random_unit_vectors(samples, config.moco.dim)
        self.bank = bank.to(runtime.device, runtime.weights_dtype)
        self._coefficients = torch.randint(1, _PRIME, (3, self.negatives)).to(runtime.device)

    def sample_rows(self, step: Tensor) -> Tensor:
        """K rows, with replacement. A random polynomial of the step needs no generator state."""
        a, b, c = self._coefficients.unbind()
        polynomial = ((a * step + b) % _PRIME * step + c) % _PRIME  # a step^2 + b step + c
        return polynomial % len(self.bank)

    def contrast(self, batch: Batch) -> Iterator[Contrast]:
        negatives = self.bank[self.sample_rows(batch.step)].to(self.runtime.dtype)  # [K, C]
        for images in self.micro_batches:
            q = self.encode_queries(batch, images)  # [views * n, C]
            k = self.bank[batch.ids[images]].repeat(self.views, 1)
            yield Contrast(*self.info_nce(q, k, negatives), q, new_keys=q)

    def combine(self, batch: Batch, parts: list[Contrast]) -> Contrast:
        """Every rank's bank takes in every rank's queries."""
        whole = super().combine(batch, parts)
        all_q = gather_in_order(whole.q, self.views, slice(None), self.ranks)  # [views, N, C]
        return whole._replace(new_keys=all_q.mean(0), new_ids=self.ranks.gather(batch.ids))

    def commit(self, contrast: Contrast, finite: Tensor) -> None:
        """Each image's stored vector moves toward its new query."""
        assert contrast.new_ids is not None
        moved = contrast.new_keys.lerp(self.bank[contrast.new_ids], self.config.bank_momentum)
        write_rows_(self.bank, contrast.new_ids, F.normalize(moved, dim=1), finite)

    def tensors(self) -> dict[str, Tensor]:
        return {"bank": self.bank, "bank_sampler": self._coefficients}
