"""What the step needs from a contrastive mechanism. The paper compares three, and v3 is a fourth.

Shapes: n images on this rank, or in one of its micro-batches; N on all ranks; vectors of length C.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.data.cache.room import memory_of
from mocofast.engine.config import Config
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch
from mocofast.kernels.info_nce import GroupIds, in_one_group, info_nce_with_top1

_SHARE_OF_MEMORY = 0.25  # A checkpoint holds two more copies for a moment.


class Contrast(NamedTuple):
    loss: Tensor  # The mean over this rank's queries.
    top1: Tensor  # The share of them whose own key scores highest.
    q: Tensor  # [views * n, C]
    new_keys: Tensor  # What the mechanism may store of the global batch, for later steps.
    new_ids: Tensor | None = None  # The samples or groups of those, if it needs to know.


class Mechanism(ABC):
    """`encoders` has the "query" encoder, and any "key" encoder that follows it by momentum."""

    negatives: int

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        self.config, self.runtime = config.moco, runtime
        self.ranks, self.views = runtime.ranks, config.moco.views
        self.query_encoder = FlatEncoder(encoder, config, runtime, trained=True)
        self.encoders = {"query": self.query_encoder}
        batch, at_a_time = config.train.batch_size, config.images_at_a_time(self.ranks.size)
        starts = range(0, batch // self.ranks.size, at_a_time)
        self.micro_batches = [slice(start, start + at_a_time) for start in starts]
        # For each of this rank's images, its position in the global batch.
        self._positions = torch.arange(batch, device=runtime.device)[self.ranks.share(batch)]
        self._info_nce = info_nce_with_top1
        if runtime.choices.info_nce == "compiled":
            self._info_nce = torch.compile(info_nce_with_top1, fullgraph=True, dynamic=False)

    @abstractmethod
    def contrast(self, batch: Batch) -> Iterator[Contrast]:
        """The loss of each micro-batch in turn. It changes nothing that a checkpoint holds."""

    def combine(self, batch: Batch, parts: list[Contrast]) -> Contrast:
        """The whole batch's, once each part's backward pass is done."""
        if len(parts) == 1:
            return parts[0]
        return parts[-1]._replace(
            loss=torch.stack([part.loss for part in parts]).mean(),
            top1=torch.stack([part.top1 for part in parts]).mean(),
            q=self.joined([part.q for part in parts]),
        )

    def commit(self, contrast: Contrast, finite: Tensor) -> None:  # noqa: B027
        """Store any keys that outlive the step, if the device-side flag is true."""

    def tensors(self) -> dict[str, Tensor]:
        """Live state besides the encoders."""
        return {}

    @property
    def chance_loss(self) -> float:
        """The loss of an encoder that cannot tell its own key from the negatives."""
        return self.views * math.log(self.negatives + 1)

    @property
    def passes(self) -> int:
        """An image's work, in forward passes. A backward pass counts as two."""
        return self.views * (3 + ("key" in self.encoders))

    def info_nce(
        self, q: Tensor, k: Tensor, negatives: Tensor, groups: GroupIds | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss and the top-1 accuracy, with `k` as each query's positive."""
        in_triton = "info_nce" in self.runtime.kernels
        return self._info_nce(q, k, negatives, self.config.temperature, in_triton, groups)

    def all_group_ids(self, batch: Batch) -> Tensor | None:
        """`[N]`, if the images have groups."""
        return self.ranks.gather(batch.group_ids) if len(batch.group_ids) else None

    def in_batch_loss(
        self, q: Tensor, all_k: Tensor, images: slice, group_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The same, with the other keys of a view in `[views, N, C]` as the negatives."""
        similarities = q.unflatten(0, (self.views, -1)) @ all_k.mT  # [views, n, N]
        logits = similarities.flatten(0, 1) / self.config.temperature
        positions = self._positions[images, None]  # An image may have several queries in a view.
        own_keys = positions.expand(
            self.views, -1, similarities.shape[1] // len(positions)
        ).flatten()
        if group_ids is not None:  # The rest of a query's own group are no negatives.
            same_group = in_one_group(group_ids[own_keys], group_ids)
            logits = logits.masked_fill(same_group.scatter(1, own_keys[:, None], False), -math.inf)
        return F.cross_entropy(logits, own_keys), (logits.argmax(1) == own_keys).to(q.dtype).mean()

    def encode_queries(self, batch: Batch, images: slice) -> Tensor:
        return self.query_encoder(
            self.part(batch.queries, images), self.part(batch.dropout_seeds[0], images)
        )

    def part(self, rows: Tensor, images: slice) -> Tensor:
        """One micro-batch's rows of `[views * n, ...]`."""
        return torch.unflatten(rows, 0, (self.views, -1))[:, images].flatten(0, 1)

    def joined(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `part`."""
        if len(parts) == 1:
            return parts[0]
        return torch.cat([rows.unflatten(0, (self.views, -1)) for rows in parts], 1).flatten(0, 1)

    def of_this_rank(self, vectors: Tensor) -> Tensor:
        """This rank's `[views * n, C]` of the global `[views, N, C]`."""
        return vectors[:, self.ranks.share(vectors.shape[1])].flatten(0, 1)


def require_room(what: str, rows: int, config: Config, runtime: Runtime, remedy: str) -> None:
    """The vectors are drawn on the host and live on the device, so they must fit both."""
    needed = rows * config.moco.dim * runtime.weights_dtype.itemsize
    budget = _SHARE_OF_MEMORY * min(memory_of(runtime.device), memory_of(torch.device("cpu")))
    if needed > budget:
        raise UsageError(
            f"{what} of {rows:,} x {config.moco.dim} takes {needed / 1e9:.1f} GB on each rank, and "
            f"may use {budget / 1e9:.1f} GB. {remedy}, or lower moco.dim."
        )


def random_unit_vectors(count: int, dim: int) -> Tensor:
    """Drawn on the host, so that the seed gives the same ones on any device."""
    vectors = torch.randn(count, dim)
    return F.normalize(vectors, dim=1, out=vectors)


def write_rows_(table: Tensor, rows: Tensor, values: Tensor, finite: Tensor) -> None:
    """`table[rows] = values` if `finite`, with no wait for the device to tell."""
    table.index_copy_(0, rows, torch.where(finite, values.to(table.dtype), table[rows]))
