"""The paper's memory-bank baseline, which stores one vector for each image of the dataset.

A query's positive key is its own image's stored vector, and its negatives are randomly drawn ones.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.methods.contrastive import Contrastive
from mocofast.engine.methods.method import random_unit_vectors

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step, Update

_PRIME = 2**31 - 1


class MemoryBank(Contrastive):
    negatives = "bank"

    def check(self) -> None:
        super().check()
        if self.config.data.group_column:
            raise UsageError(
                "A memory bank's key is the image's own stored vector, so it cannot take "
                "data.group_column. Use another moco.mechanism."
            )

    def setup(self, images: int) -> None:
        self.bank = random_unit_vectors(images, self.config.moco.dim)
        self.bank_sampler = torch.randint(1, _PRIME, (3, self.config.moco.queue_size))

    def sample_rows(self, step: Tensor) -> Tensor:
        """Return the indices of the K rows of the bank that are this step's negatives.

        They are drawn with replacement. Each is a fixed random polynomial of the step number, so no
        random generator is needed.
        """
        a, b, c = self.bank_sampler.unbind()
        polynomial = ((a * step + b) % _PRIME * step + c) % _PRIME  # a step^2 + b step + c
        return polynomial % len(self.bank)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        negatives = self.bank[self.sample_rows(step.number)]
        return {"info_nce": step.info_nce(step.queries(), self.bank[step.ids], negatives)}

    def update(self, step: "Update") -> None:
        """Move each image's vector in the bank toward the image's new query, and normalise it."""
        ids = step.all_ids()
        moved = step.all_queries().mean(0).lerp(self.bank[ids], self.config.moco.bank_momentum)
        step.write(self.bank, F.normalize(moved, dim=1), rows=ids)
