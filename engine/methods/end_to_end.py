"""End-to-end: one encoder for both views, with the batch's other keys as negatives."""

from typing import TYPE_CHECKING

from torch import Tensor

from mocofast.engine.methods.contrastive import Contrastive

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step


class EndToEnd(Contrastive):
    keys_from = "query encoder"
    negatives = "batch"
    needs_whole_batch = True  # Each loss reaches the keys of the whole batch.

    def losses(self, step: "Step") -> dict[str, Tensor]:
        return {"info_nce": step.info_nce_in_batch(step.queries())}
