"""An example of a custom pretraining method: BYOL (Grill et al., 2020).

mocofast pretrain --moco.mechanism import:examples.byol:Byol --data.path IMAGES --out runs/byol

The online network predicts the target network's projection of the other view. There are no
negatives. The target network is the momentum encoder, so `moco.momentum` is the paper's tau.
"""

from torch import Tensor, nn

import mocofast


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Byol(mocofast.Method):
    keys_from = "momentum encoder"

    def heads(self, width: int) -> tuple[nn.Module, nn.Module]:
        hidden, dim = self.config.model.head_width or 4096, self.config.moco.dim
        return mlp(width, hidden, dim), mlp(dim, hidden, dim)

    def losses(self, step: mocofast.Step) -> dict[str, Tensor]:
        # Queries and keys are unit vectors, [2 views, images, dim]. Each key comes from the other
        # view of its query's image.
        predictions, targets = step.queries(), step.keys()
        squared_errors = (predictions - targets).square().sum(-1)
        return {"byol": squared_errors.mean(1).sum()}
