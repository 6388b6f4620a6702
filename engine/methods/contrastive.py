"""The base class of the built-in contrastive methods: two views of each image, and InfoNCE."""

import math

from mocofast.base.errors import UsageError
from mocofast.engine.methods.method import AuthorsLayout, Method


class Contrastive(Method):
    symmetric: bool | None = None
    authors_layout: AuthorsLayout = "v2"

    def check(self) -> None:
        if self.config.model.head == "none":
            name = self.config.moco.mechanism
            raise UsageError(f"model.head=none is for v3 and v3_shuffled. Use mlp with {name}.")

    @property
    def chance_loss(self) -> float:
        moco, batch = self.config.moco, self.config.train.batch_size
        return moco.views * math.log(batch if self.negatives == "batch" else moco.queue_size + 1)
