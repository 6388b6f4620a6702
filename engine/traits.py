"""What the rest of the engine must know of each mechanism. It imports no torch, as the config."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Traits:
    keys: Literal["momentum encoder", "query encoder", "bank"]
    negatives: Literal["queue", "bank", "batch"]
    is_always_symmetric: bool = False
    heads: Literal["model.head", "v3", "fast_moco"] = "model.head"
    synchronises_bn: bool = False  # In place of shuffle-BN.
    patches_a_side: int = 1  # Into which a query is cut.

    @property
    def has_own_heads(self) -> bool:
        """A projector and a predictor. Its blocks then start as the identity."""
        return self.heads != "model.head"

    @property
    def has_key_encoder(self) -> bool:
        return self.keys == "momentum encoder"

    @property
    def trains_keys(self) -> bool:
        """Each loss then reaches the whole batch's keys, which rules out micro-batches."""
        return self.keys == "query encoder"

    @property
    def has_stored_negatives(self) -> bool:
        return self.negatives != "batch"


TRAITS = {
    "moco": Traits(keys="momentum encoder", negatives="queue"),
    "v3": Traits(
        keys="momentum encoder",
        negatives="batch",
        is_always_symmetric=True,
        heads="v3",
        synchronises_bn=True,
    ),
    "v3_shuffled": Traits(keys="momentum encoder", negatives="batch", heads="v3"),
    "fast_moco": Traits(
        keys="momentum encoder",
        negatives="batch",
        is_always_symmetric=True,
        heads="fast_moco",
        synchronises_bn=True,
        patches_a_side=2,
    ),
    "end_to_end": Traits(keys="query encoder", negatives="batch"),
    "memory_bank": Traits(keys="bank", negatives="bank"),
}
