"""What the step needs from a contrastive mechanism. The paper compares three."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.methods.batch import Batch
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.flat_encoder import FlatEncoder
from mocofast.engine.runtime.plan import Runtime


class Contrast(NamedTuple):
    """This rank's mean loss and pretext accuracy over all its queries `q`."""

    loss: Tensor
    top1: Tensor
    q: Tensor


class Mechanism(ABC):
    """`encoders` names the query encoder and, as "key", one that the optimizer moves after it."""

    negatives: int

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        self.config, self.ranks, self.views = config.moco, runtime.ranks, config.moco.views
        self.query_encoder = FlatEncoder(encoder, config, runtime, trained=True)
        self.encoders = {"query": self.query_encoder}

    @abstractmethod
    def contrast(self, batch: Batch) -> Contrast:
        """Compute the loss, changing nothing that a checkpoint holds."""

    @abstractmethod
    def commit(self, finite: Tensor) -> None:
        """Store what `contrast` produced, if the device-side flag is true."""

    def tensors(self) -> dict[str, Tensor]:
        """Live state besides the encoders."""
        return {}

    def local(self, vectors: Tensor) -> Tensor:
        """This rank's `[views * n, C]` of the global `[views, N, C]`."""
        return vectors[:, self.ranks.share(vectors.shape[1])].flatten(0, 1)


def random_unit_vectors(count: int, dim: int) -> Tensor:
    """Drawn on the host, so that the seed gives the same ones on any device."""
    vectors = torch.randn(count, dim)
    return F.normalize(vectors, dim=1, out=vectors)


def write_rows_(table: Tensor, rows: Tensor, values: Tensor, finite: Tensor) -> None:
    table.index_copy_(0, rows, torch.where(finite, values.to(table.dtype), table[rows]))
