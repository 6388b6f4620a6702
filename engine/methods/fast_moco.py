"""Fast-MoCo (Ci et al., 2022): v3, with six queries from each view for the price of one.

    p1, ..., p4 = backbone(the view's four quarters)
    q_ij = heads((p_i + p_j) / 2)            for each of the six pairs
    loss = the mean of cross_entropy(q_ij.k / T, own key) over the pairs and both views

The keys are the other view's, from whole images, as in `moco_v3.py`.
"""

from itertools import combinations

import torch
from torch import Tensor

from mocofast.engine.methods.moco_v3 import MocoV3
from mocofast.engine.training.batch import Batch


class FastMoco(MocoV3):
    @property
    def loss_factor(self) -> float:
        """The step sums the two views' losses."""
        return 1 / 2

    def encode_queries(self, batch: Batch, images: slice) -> Tensor:
        """`[2 * n * 6, C]`. An image's rows stay together, and so in one BN group."""
        views, seeds = self.part(batch.queries, images), self.part(batch.dropout_seeds[0], images)
        own_seeds = seeds[:, None] ^ (torch.arange(4, device=seeds.device) << 30)
        features = self.query_encoder.features(_quarters(views), own_seeds.flatten())
        pairs = combinations(features.view(len(views), 4, -1).unbind(1), 2)
        means = torch.stack([first + second for first, second in pairs], dim=1) / 2
        return self.query_encoder.project(means.flatten(0, 1))


def _quarters(views: Tensor) -> Tensor:
    """`[n, H, W, channels]` to `[n * 4, H / 2, W / 2, channels]`."""
    count, size, _, channels = views.shape
    halves = views.view(count, 2, size // 2, 2, size // 2, channels)
    return halves.transpose(2, 3).flatten(0, 2)
