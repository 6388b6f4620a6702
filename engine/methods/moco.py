"""MoCo: keys from a momentum encoder, negatives from a queue. The paper's Algorithm 1.

    x_q, x_k = aug(x), aug(x)                         the loader; `batch.py` shuffles x_k
    k = f_k(x_k).detach()                             `start_keys`, in `momentum.py`
    q = f_q(x_q)                                      `contrast`
    loss = cross_entropy([q.k, q.queue] / T, 0)       `contrast`
    loss.backward()                                   `training/step.py`
    update(f_q.params)                                `kernels/optim/sgd.py`
    f_k.params = m f_k.params + (1 - m) f_q.params    `kernels/optim/buffers.py`, in the same pass
    enqueue(queue, k); dequeue(queue)                 `commit`

The momentum update is fused into the optimizer, which has the new weights in its registers.
Shapes: n images on this rank, N on all ranks, K negatives, vectors of length C.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mocofast.data.labels.groups import ALONE
from mocofast.engine.config import Config
from mocofast.engine.methods.mechanism import (
    Contrast,
    random_unit_vectors,
    require_room,
    write_rows_,
)
from mocofast.engine.methods.momentum import MomentumMechanism
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch


class Moco(MomentumMechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        require_room("A queue", config.moco.queue_size, config, runtime, "Lower moco.queue_size")
        super().__init__(encoder, config, runtime, samples)
        self.negatives = config.moco.queue_size
        queue = random_unit_vectors(self.negatives, config.moco.dim)
        self.queue = queue.to(runtime.device, runtime.dtype)  # [K, C]
        self.oldest = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self.queue_groups = None  # [K]: a key is no negative for the queries of its own group.
        if config.data.group_column:
            self.queue_groups = self.oldest.new_full((self.negatives,), ALONE, dtype=torch.int32)

    def contrast(self, batch: Batch) -> Iterator[Contrast]:
        all_keys = self.start_keys(batch)  # [views, N, C], once it is called
        group_ids = self.all_group_ids(batch)
        for images in self.micro_batches:
            q = self.encode_queries(batch, images)  # [views * n, C]
            k = self.part(self.of_this_rank(all_keys()), images)  # [views * n, C]
            groups = None
            if self.queue_groups is not None:
                groups = batch.group_ids[images].repeat(self.views), self.queue_groups
            loss, top1 = self.info_nce(q, k, self.queue, groups)
            yield Contrast(loss, top1, q, new_keys=all_keys().flatten(0, 1), new_ids=group_ids)

    def commit(self, contrast: Contrast, finite: Tensor) -> None:
        """The new keys take the place of the oldest ones."""
        count, size = len(contrast.new_keys), len(self.queue)
        rows = (self.oldest + torch.arange(count, device=finite.device)) % size
        write_rows_(self.queue, rows, contrast.new_keys, finite)
        if self.queue_groups is not None and contrast.new_ids is not None:
            write_rows_(self.queue_groups, rows, contrast.new_ids.repeat(self.views), finite)
        self.oldest.copy_(torch.where(finite, (self.oldest + count) % size, self.oldest))

    def tensors(self) -> dict[str, Tensor]:
        groups = {} if self.queue_groups is None else {"queue_groups": self.queue_groups}
        return {"queue": self.queue, "queue_oldest": self.oldest, **groups}
