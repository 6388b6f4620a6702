"""MoCo v3: the negatives are the rest of the global batch. Algorithm 1 of Chen, Xie and He, 2021.

    q1, q2 = f_q(x1), f_q(x2)                backbone, projector and predictor
    k1, k2 = f_k(x1), f_k(x2)                backbone and projector
    loss = ctr(q1, k2) + ctr(q2, k1)         ctr(q, k) = 2 T cross_entropy(q.k / T, own key)

There is no queue. BatchNorm is synchronised, or under the name `v3_shuffled` has MoCo's groups and
shuffle-BN. The rest of the step is as in `moco.py`.
"""

from collections.abc import Iterator

from mocofast.engine.config import Config
from mocofast.engine.methods.mechanism import Contrast
from mocofast.engine.methods.momentum import MomentumMechanism
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch


class MocoV3(MomentumMechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        super().__init__(encoder, config, runtime, samples)
        self.negatives = config.train.batch_size - 1

    @property
    def loss_factor(self) -> float:
        return 2 * self.config.temperature

    def contrast(self, batch: Batch) -> Iterator[Contrast]:
        all_keys = self.start_keys(batch)  # `batch.keys` has the two views swapped.
        group_ids = self.all_group_ids(batch)
        for images in self.micro_batches:
            q = self.encode_queries(batch, images)  # [2 * n, C]
            loss, top1 = self.in_batch_loss(q, all_keys(), images, group_ids)
            yield Contrast(self.loss_factor * loss, top1, q, new_keys=all_keys())

    @property
    def chance_loss(self) -> float:
        return self.loss_factor * super().chance_loss
