"""The paper's encoder: a backbone and a projection head."""

from torch import Tensor, nn

from mocofast.engine.config import ModelConfig
from mocofast.engine.models.resnet import FusedNorm, ResNet


class Encoder(nn.Module):
    def __init__(self, model: ModelConfig, dim: int) -> None:
        super().__init__()
        self.backbone = ResNet(model.arch, model.stem)
        width = self.backbone.num_features
        hidden = [nn.Linear(width, width), nn.ReLU()] if model.head == "mlp" else []
        self.head = nn.Sequential(*hidden, nn.Linear(width, dim))

    def forward(self, images: Tensor, fused_norm: FusedNorm) -> Tensor:
        """The pretraining pass: normalised images `[N, 3, H, W]` to `[N, dim]`."""
        output: Tensor = self.head(self.backbone.forward_fused(images, fused_norm))
        return output
