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
        features = feature_width(self.backbone)
        hidden = model.head_width or features
        if config.moco.traits.has_predictor:
            hidden_layers = [hidden] * (2 if model.is_vit else 1)
            self.head = _v3_head([features, *hidden_layers, dim], ends_in_norm=True)
            self.predictor = _v3_head([dim, hidden, dim], ends_in_norm=model.is_vit)
        elif model.head == "mlp":
            self.head = nn.Sequential(
                nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, dim)
            )
            self.predictor = nn.Sequential()
        else:
            self.head, self.predictor = nn.Sequential(nn.Linear(features, dim)), nn.Sequential()


def _v3_head(widths: list[int], ends_in_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=False))
    if ends_in_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)
