"""The encoder: a backbone, and the method's projection head and predictor."""

from torch import nn

from mocofast.engine.config import Config
from mocofast.engine.models.backbones import feature_width, make_backbone
from mocofast.engine.models.feature_maps import map_widths
from mocofast.engine.models.resnet import ResNet


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone = make_backbone(config)
        self.features = feature_width(self.backbone, config)
        self.head, predictor = make_heads(config, self.features)
        self.predictor = nn.Sequential() if predictor is None else predictor
        if config.moco.method.dense:
            width = sum(_map_widths(self.backbone, config))
            self.patch_head = nn.Linear(width, config.moco.patch_dim or config.moco.dim)


def _map_widths(backbone: nn.Module, config: Config) -> list[int]:
    """Return the number of channels in each of the backbone's feature maps.

    Our ResNets state the numbers, because they may be built on the meta device, where a trial pass
    cannot run.
    """
    if isinstance(backbone, ResNet):
        return backbone.map_widths
    return map_widths(backbone, config.model.arch, config.data.channels, config.view_size)


def make_heads(config: Config, width: int) -> tuple[nn.Module, nn.Module | None]:
    heads = config.moco.method(config).heads(width)
    return (heads, None) if isinstance(heads, nn.Module) else heads
