"""The encoder: a backbone, and the method's projection head and predictor."""

from torch import nn

from mocofast.engine.config import Config
from mocofast.engine.models.backbones import feature_width, make_backbone


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone = make_backbone(config)
        self.features = feature_width(self.backbone, config)
        self.head, predictor = make_heads(config, self.features)
        self.predictor = nn.Sequential() if predictor is None else predictor


def make_heads(config: Config, width: int) -> tuple[nn.Module, nn.Module | None]:
    heads = config.moco.method(config).heads(width)
    return (heads, None) if isinstance(heads, nn.Module) else heads
