"""Fast-MoCo (Ci et al., 2022): MoCo v3, with six queries from each view for the price of one.

    p1, ..., p4 = backbone(the view's four quarters)
    q_ij = heads((p_i + p_j) / 2)            for each of the six pairs
    loss = the mean of cross_entropy(q_ij.k / T, own key) over the pairs and both views

The keys come from the other view, which is not cut into quarters, as in `moco_v3.py`.
"""

from itertools import combinations

import torch
from torch import Tensor, nn

from mocofast.engine.methods.contrastive import Contrastive
from mocofast.engine.methods.moco_v3 import MocoV3, mlp


class FastMoco(MocoV3):
    patches_a_side = 2
    authors_layout = None

    def check(self) -> None:
        Contrastive.check(self)  # Unlike MoCo v3, this method refuses `model.head=none`.

    def heads(self, width: int) -> tuple[nn.Module, nn.Module]:
        dim, hidden = self.config.moco.dim, self.config.model.head_width or width
        projector = mlp([width, hidden, hidden, dim], nn.BatchNorm1d(dim), bias=True)
        return projector, mlp([dim, max(1, hidden // 4), dim], None, bias=True)

    def join_patches(self, features: Tensor) -> Tensor:
        pairs = combinations(features.unbind(1), 2)
        return torch.stack([first + second for first, second in pairs], dim=1) / 2

    @property
    def loss_factor(self) -> float:
        """The factor on the loss: 1/2, which turns InfoNCE's sum over two views into a mean."""
        return 1 / 2
