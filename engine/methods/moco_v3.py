"""MoCo v3: the negatives are the rest of the global batch. Algorithm 1 of Chen, Xie and He, 2021.

q1, q2 = f_q(x1), f_q(x2)                backbone, projector and predictor
k1, k2 = f_k(x1), f_k(x2)                backbone and projector
loss = ctr(q1, k2) + ctr(q2, k1)         ctr(q, k) = 2 T cross_entropy(q.k / T, own key)
"""

from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor, nn

from mocofast.engine.methods.contrastive import Contrastive
from mocofast.engine.methods.method import AuthorsLayout, Heads

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step


class MocoV3(Contrastive):
    keys_from = "momentum encoder"
    negatives = "batch"
    symmetric: bool | None = True
    synchronises_bn = True
    starts_as_identity = True
    authors_layout: AuthorsLayout = "v3"

    def check(self) -> None:
        """Accept any config. With no heads, the loss uses the standardised backbone features."""

    def heads(self, width: int) -> Heads:
        model, dim = self.config.model, self.config.moco.dim
        if model.head == "none":
            return super().heads(width)
        hidden = model.head_width or width
        hidden_layers = [hidden] * (2 if model.is_vit else 1)
        projector = mlp([width, *hidden_layers, dim], nn.BatchNorm1d(dim, affine=False))
        last_norm = nn.BatchNorm1d(dim, affine=False) if model.is_vit else None
        return projector, mlp([dim, hidden, dim], last_norm)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        return {"info_nce": self.loss_factor * step.info_nce_in_batch(step.queries())}

    @property
    def loss_factor(self) -> float:
        return 2 * self.config.moco.temperature

    @property
    def chance_loss(self) -> float:
        return self.loss_factor * super().chance_loss


class ShuffledMocoV3(MocoV3):
    """MoCo v3 with the small BatchNorm groups and the shuffle-BN of v1 and v2."""

    symmetric = None
    synchronises_bn = False


def mlp(widths: list[int], last_norm: nn.Module | None, bias: bool = False) -> nn.Sequential:
    """Return linear layers between these widths, with BatchNorm and a ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias))
    if last_norm is not None:
        layers.append(last_norm)
    return nn.Sequential(*layers)
