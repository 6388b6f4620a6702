"""End-to-end: one encoder for both views, with the batch's other keys as negatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.methods.batch import Batch
from mocofast.engine.methods.mechanism import Contrast, Mechanism
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime


class EndToEnd(Mechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        super().__init__(encoder, config, runtime, samples)
        self.negatives = config.train.batch_size - 1
        positions = torch.arange(config.train.batch_size, device=runtime.device)
        # For each of this rank's queries, the position of its key in the global batch.
        self._own_keys = positions[self.ranks.share(len(positions))].repeat(self.views)

    def contrast(self, batch: Batch) -> Contrast:
        # One pass serves both, since no BN group spans the two halves.
        q, k = self.query_encoder(torch.cat([batch.queries, batch.keys])).chunk(2)
        k = gather_in_order(k, self.views, batch.unshuffle, self.ranks)  # [views, N, C]
        similarities = q.unflatten(0, (self.views, -1)) @ k.mT  # [views, n, N]
        logits = similarities.flatten(0, 1) / self.config.temperature
        loss = F.cross_entropy(logits, self._own_keys)
        top1 = (logits.argmax(1) == self._own_keys).to(q.dtype).mean()
        return Contrast(loss, top1, q, new_keys=k)

    def commit(self, contrast: Contrast, finite: Tensor) -> None:
        """No keys outlive the step."""
