"""BatchNorm over groups of samples, as if each group were on a GPU of its own."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from mocofast.engine.models.as_products import convolve
from mocofast.engine.models.resnet import shortcut_stride
from mocofast.kernels.batch_norm import tiles as batch_norm_tiles
from mocofast.kernels.batch_norm.compiled import compiled_batch_norm_relu
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.peers import Peers
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.convolution import conv2d
from mocofast.kernels.fold.layer import ConvBranch, folded_block_end
from mocofast.kernels.side_stream import IN_TURN, SideStream


@dataclass(kw_only=True)
class GroupedNorm:
    """Computes a ResNet's fused BatchNorm layers in one forward pass, over groups of samples.

    It implements `FusedNorm`, and collects every layer's batch statistics in `moments`. The
    modules' running statistics are left alone: the training step updates them, if it was finite.
    """

    group_size: int
    peers: Peers | None = None  # The ranks that each BatchNorm group spans.
    kernels: frozenset[str] = frozenset()  # The names of the kernels that run in Triton.
    in_cpp: bool = False
    compiled: bool = False
    tiles: str = batch_norm_tiles.DEFAULT_TILES
    folded_stages: tuple[int, ...] = ()
    gradient_stream: SideStream = IN_TURN  # The stream for the convolutions' weight gradients.

    def __post_init__(self) -> None:
        self.moments: list[Tensor] = []  # Each layer's mean and variance, [groups, 2, channels].

    def __call__(
        self,
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
        known_sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        other: Branch | Tensor | None = shortcut
        if shortcut is not None and shortcut_norm is not None:
            other = Branch(shortcut, shortcut_norm.weight, shortcut_norm.bias)
        layer = Branch(x, norm.weight, norm.bias), self.group_size, other, pool
        if self.compiled and not self.peers:
            activation, moments = compiled_batch_norm_relu(*layer)
        else:
            in_triton = "batch_norm" in self.kernels
            activation, moments = batch_norm_relu(
                *layer,
                in_triton=in_triton,
                in_cpp=self.in_cpp,
                tiles=self.tiles,
                known_sums=known_sums,
                peers=self.peers,
            )
        self.moments += moments
        return activation

    def convolve(self, x: Tensor, conv: nn.Conv2d, stride: int | None = None) -> Tensor:
        stride = stride or conv.stride[0]
        if self.gradient_stream.is_enabled:
            return conv2d(x, conv.weight, stride, conv.kernel_size[0] // 2, self.gradient_stream)
        return convolve(x, conv) if stride == conv.stride[0] else F.conv2d(x, conv.weight)

    def fold(
        self, x: Tensor, skip: Tensor, block: Bottleneck, next_block: Bottleneck | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        shortcut: ConvBranch | Tensor = skip
        if block.downsample is not None:
            shortcut = _conv_branch(skip, *block.downsample)._replace(
                stride=shortcut_stride(skip, x)
            )
        found = folded_block_end(
            _conv_branch(x, block.conv3, block.bn3),
            self.group_size,
            shortcut,
            None if next_block is None else next_block.conv1.weight,
            in_triton="fold" in self.kernels,
            halve=next_block is not None and next_block.stride == 2,
            side_stream=self.gradient_stream,
        )
        self.moments += found.moments
        return (
            found.y if found.following is None else found.following,
            found.y,
            found.following_sums,
        )


def _conv_branch(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> ConvBranch:
    return ConvBranch(x, conv.weight, norm.weight, norm.bias)
