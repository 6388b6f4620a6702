"""MoCo: keys from a momentum encoder, negatives from a queue. The paper's Algorithm 1."""

import torch
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.methods.batch import Batch
from mocofast.engine.methods.mechanism import Contrast, Mechanism, random_unit_vectors, write_rows_
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.flat_encoder import FlatEncoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.info_nce import info_nce_with_top1


class Moco(Mechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        super().__init__(encoder, config, runtime, samples)
        self.key_encoder = FlatEncoder(encoder, config, runtime, trained=False)
        # The optimizer's pass also does `key = m * key + (1 - m) * query`.
        self.encoders["key"] = self.key_encoder
        self.negatives = config.moco.queue_size
        queue = random_unit_vectors(self.negatives, config.moco.dim)
        self.queue = queue.to(runtime.device, runtime.dtype)  # [K, C]
        self.oldest = torch.zeros((), dtype=torch.int64, device=runtime.device)

    def contrast(self, batch: Batch) -> Contrast:
        # Keys first: their activations are freed before the queries' pile up.
        with torch.no_grad():
            k = self.key_encoder(batch.keys)  # [n, C], shuffled
            k = gather_in_order(k, self.views, batch.unshuffle, self.ranks)  # [views, N, C]
        q = self.query_encoder(batch.queries)  # [n, C]
        loss, top1 = info_nce_with_top1(q, self.local(k), self.queue, self.config.temperature)
        self._new_keys = k.flatten(0, 1)
        return Contrast(loss, top1, q)

    def commit(self, finite: Tensor) -> None:
        count = len(self._new_keys)
        rows = (self.oldest + torch.arange(count, device=finite.device)) % len(self.queue)
        write_rows_(self.queue, rows, self._new_keys, finite)
        self.oldest.add_(finite, alpha=count).remainder_(len(self.queue))

    def tensors(self) -> dict[str, Tensor]:
        return {"queue": self.queue, "queue_oldest": self.oldest}
