"""What MoCo and MoCo v3 share: keys from an encoder that follows the query encoder by momentum."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.methods.mechanism import Mechanism
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch
from mocofast.kernels.side_stream import SideStream


class MomentumMechanism(Mechanism):
    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        super().__init__(encoder, config, runtime, samples)
        # It starts as a copy of the query encoder. Under this name, the optimizer moves it.
        self.key_encoder = FlatEncoder(encoder, config, runtime, trained=False)
        self.encoders["key"] = self.key_encoder
        self._key_stream = SideStream(enabled=runtime.choices.key_stream)

    def start_keys(self, batch: Batch) -> Callable[[], Tensor]:
        """Returns what waits for the global batch's keys `[views, N, C]`, in the samples' order.

        Keys come first, so that their activations are freed before the queries' pile up.
        """
        with torch.no_grad(), self._key_stream.fork(batch.keys, batch.dropout_seeds):
            parts = [
                self.key_encoder(
                    self.part(batch.keys, images), self.part(batch.dropout_seeds[1], images)
                )
                for images in self.micro_batches
            ]
            shuffled_k = self.joined(parts)  # [views * n, C]

        @cache
        def all_keys() -> Tensor:
            self._key_stream.join(shuffled_k, *self.key_encoder.statistics_of_passes)
            return gather_in_order(shuffled_k, self.views, batch.unshuffle, self.ranks)

        return all_keys
