"""The paper's end-to-end baseline: one trained encoder computes both queries and keys.

A query's negatives are the keys of the other images in the batch.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from mocofast.engine.methods.contrastive import Contrastive

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step


class EndToEnd(Contrastive):
    keys_from = "query encoder"
    negatives = "batch"
    needs_whole_batch = True  # Each query's loss sends gradients to all keys of the batch.

    def losses(self, step: "Step") -> dict[str, Tensor]:
        return {"info_nce": step.info_nce_in_batch(step.queries())}
