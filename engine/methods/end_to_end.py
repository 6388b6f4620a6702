"""End-to-end: one encoder for both views, with the batch's other keys as negatives."""

from collections.abc import Iterator

import torch

from mocofast.engine.config import Config
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.methods.mechanism import Contrast, Mechanism
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch


class EndToEnd(Mechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        super().__init__(encoder, config, runtime, samples)
        self.negatives = config.train.batch_size - 1

    @property
    def passes(self) -> int:
        """The keys have a backward pass too."""
        return 2 * super().passes

    def contrast(self, batch: Batch) -> Iterator[Contrast]:
        (images,) = self.micro_batches
        # One pass serves both, since no BN group spans the two halves.
        pixels = torch.cat([batch.queries, batch.keys])
        q, k = self.query_encoder(pixels, batch.dropout_seeds.flatten()).chunk(2)
        all_k = gather_in_order(k, self.views, batch.unshuffle, self.ranks)  # [views, N, C]
        loss, top1 = self.in_batch_loss(q, all_k, images, self.all_group_ids(batch))
        yield Contrast(loss, top1, q, new_keys=all_k)
