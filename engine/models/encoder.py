"""The encoder: a backbone, a projection head and, in MoCo v3, a predictor."""

from itertools import pairwise

from torch import nn

from mocofast.engine.config import Config
from mocofast.engine.models.backbones import feature_width, make_backbone


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        model, dim = config.model, config.moco.dim
        self.backbone = make_backbone(config)
        features = self.features = feature_width(self.backbone, config)
        hidden = model.head_width or features
        if model.head == "none":
            self.head = nn.Sequential(nn.BatchNorm1d(features, affine=False))
            self.predictor = nn.Sequential()
        elif config.moco.traits.heads == "fast_moco":
            self.head = _head([features, hidden, hidden, dim], nn.BatchNorm1d(dim), bias=True)
            self.predictor = _head([dim, max(1, hidden // 4), dim], None, bias=True)
        elif config.moco.traits.heads == "v3":
            hidden_layers = [hidden] * (2 if model.is_vit else 1)
            self.head = _head([features, *hidden_layers, dim], nn.BatchNorm1d(dim, affine=False))
            last_norm = nn.BatchNorm1d(dim, affine=False) if model.is_vit else None
            self.predictor = _head([dim, hidden, dim], last_norm)
        elif model.head == "mlp":
            self.head = nn.Sequential(
                nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, dim)
            )
            self.predictor = nn.Sequential()
        else:
            self.head, self.predictor = nn.Sequential(nn.Linear(features, dim)), nn.Sequential()


def _head(widths: list[int], last_norm: nn.Module | None, bias: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias))
    if last_norm is not None:
        layers.append(last_norm)
    return nn.Sequential(*layers)
