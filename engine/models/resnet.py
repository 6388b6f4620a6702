"""ResNets without a classifier, under torchvision's parameter names, at any width."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from mocofast.engine.models.feature_maps import STAGES
from mocofast.engine.models.stem import convolve_stem


class Architecture(NamedTuple):
    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, int, int, int]
    width: float = 1
    cifar_stride: int = 1  # The stride of the 3 x 3 CIFAR stem.


ARCHITECTURES = {
    # resnet8 is meant for a CPU. Its last feature map is 4 x 4 at 32 px, so smaller images still
    # cost less in proportion.
    "resnet8": Architecture(BasicBlock, (1, 1, 1, 0), width=0.5, cifar_stride=2),
    "resnet18": Architecture(BasicBlock, (2, 2, 2, 2)),
    "resnet34": Architecture(BasicBlock, (3, 4, 6, 3)),
    "resnet50": Architecture(Bottleneck, (3, 4, 6, 3)),
    "resnet101": Architecture(Bottleneck, (3, 4, 23, 3)),
    "resnet152": Architecture(Bottleneck, (3, 8, 36, 3)),
    "resnet50x2": Architecture(Bottleneck, (3, 4, 6, 3), width=2),
    "resnet50x4": Architecture(Bottleneck, (3, 4, 6, 3), width=4),
}


class FusedNorm(Protocol):
    """The fused operations that `ResNet.forward_fused` calls in place of its BatchNorm modules."""

    folded_stages: tuple[int, ...]

    def __call__(
        self,
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
        known_sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute `relu(norm(x) + shortcut_norm(shortcut))` in one operation, max-pooled if `pool`.

        The result is returned twice: once for the next convolution, and once for the next shortcut.
        """

    def convolve(self, x: Tensor, conv: nn.Conv2d, stride: int | None = None) -> Tensor:
        """Return `conv(x)`, with `stride` in place of the layer's own stride if it is given."""

    def fold(
        self, x: Tensor, skip: Tensor, block: Bottleneck, next_block: Bottleneck | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Compute the end of `block` and the first convolution of `next_block` as one operation.

        The end of a block is its last convolution, its BatchNorm, the shortcut and the ReLU. Return
        three values: the next convolution's output (or the block's, if it is the last), the pixels
        of the block's output that the next shortcut reads, and any `known_sums` for the next
        BatchNorm.
        """


def shortcut_stride(skip: Tensor, x: Tensor) -> int:
    """Return the stride, 1 or 2, that takes the shortcut's input `skip` to the resolution of `x`.

    This can differ from the projection's own stride, because a folded block may already have
    dropped the pixels that a strided projection would skip.
    """
    return 1 if skip.shape[2:] == x.shape[2:] else 2


class ResNet(nn.Module):
    """A ResNet that maps normalised images `[N, bands, H, W]` to features `[N, num_features]`."""

    def __init__(
        self, arch: str, stem: str = "imagenet", starts_as_identity: bool = False, bands: int = 3
    ) -> None:
        super().__init__()
        block, depths, width, cifar_stride = ARCHITECTURES[arch]
        channels, self.pools = round(64 * width), stem == "imagenet"
        if self.pools:
            self.conv1 = nn.Conv2d(bands, channels, 7, stride=2, padding=3, bias=False)
        else:
            self.conv1 = nn.Conv2d(bands, channels, 3, stride=cifar_stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if self.pools else nn.Identity()

        stages = [nn.Sequential() for _ in depths]
        for stage, depth in enumerate(filter(None, depths)):
            planes = self.conv1.out_channels * 2**stage
            stages[stage] = _make_stage(block, channels, planes, depth, stride=2 if stage else 1)
            channels = planes * block.expansion
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.num_features = channels
        # The number of channels in each feature map of `forward_maps`.
        self.map_widths = [channels >> n for n in reversed(range(STAGES))]
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, BasicBlock | Bottleneck) and starts_as_identity:
                nn.init.zeros_(getattr(module, "bn3", module.bn2).weight)

    def forward(self, images: Tensor) -> Tensor:
        """Return the pooled features, using stock torch: for evaluation, export and user code."""
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        feature_map: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return feature_map.mean((2, 3))

    def forward_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features, and the outputs of the last three stages."""
        maps = [self.maxpool(self.relu(self.bn1(self.conv1(images))))]
        for stage in filter(len, (self.layer1, self.layer2, self.layer3, self.layer4)):
            maps.append(stage(maps[-1]))
        return maps[-1].mean((2, 3)), maps[-STAGES:]

    def forward_fused(self, images: Tensor, fused_norm: FusedNorm) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features and the feature maps, with the fused kernels of pretraining.

        This computes `forward_maps`, but each BatchNorm is fused with the operations that follow
        it. A folded stage (see `FusedNorm.fold`) never stores its whole output, so it gives no map.
        """
        x, skip = fused_norm(convolve_stem(images, self.conv1), self.bn1, pool=self.pools)
        stages = self.layer1, self.layer2, self.layer3, self.layer4
        blocks: list[tuple[int, BasicBlock | Bottleneck]] = [
            (number, block) for number, stage in enumerate(stages, 1) for block in stage
        ]
        # Each iteration ends with the next block's first convolution, because a fold includes it.
        first_block, *next_blocks = (block for _, block in blocks)
        convolve = fused_norm.convolve
        x, known_sums = convolve(x, first_block.conv1), None
        maps: dict[int, Tensor] = {}  # Each stage's output, by the stage's number.
        for (stage, block), next_block in zip(blocks, [*next_blocks, None], strict=True):
            x, _ = fused_norm(x, block.bn1, known_sums=known_sums)
            last_conv, last_norm = block.conv2, block.bn2
            if isinstance(block, Bottleneck):
                x, _ = fused_norm(convolve(x, block.conv2), block.bn2)
                last_conv, last_norm = block.conv3, block.bn3
            if stage in fused_norm.folded_stages:
                x, skip, known_sums = fused_norm.fold(x, skip, block, next_block)
                continue
            shortcut, shortcut_norm = skip, None
            if block.downsample is not None:
                projection, shortcut_norm = block.downsample
                shortcut = convolve(skip, projection, shortcut_stride(skip, x))
            x, skip = fused_norm(convolve(x, last_conv), last_norm, shortcut, shortcut_norm)
            maps[stage] = x
            x, known_sums = x if next_block is None else convolve(x, next_block.conv1), None
        # Pooling in this layout makes the gradient channels-last too.
        features = x.permute(0, 2, 3, 1).mean((1, 2))
        return features, list(maps.values())[-STAGES:]


def _make_stage(
    block: type[BasicBlock | Bottleneck], channels: int, planes: int, depth: int, stride: int
) -> nn.Sequential:
    out_channels, downsample = planes * block.expansion, None
    if out_channels != channels:
        projection = nn.Conv2d(channels, out_channels, 1, stride, bias=False)
        downsample = nn.Sequential(projection, nn.BatchNorm2d(out_channels))
    first = block(channels, planes, stride, downsample)
    return nn.Sequential(first, *(block(out_channels, planes) for _ in range(depth - 1)))
