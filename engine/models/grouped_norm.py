"""BatchNorm over groups of samples, as if each group were on a GPU of its own."""

from dataclasses import dataclass

from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from mocofast.kernels.batch_norm import tiles as batch_norm_tiles
from mocofast.kernels.batch_norm.compiled import compiled_batch_norm_relu
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.peers import Peers
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.fold import tiles as fold_tiles
from mocofast.kernels.fold.layer import ConvBranch, folded_block_end


@dataclass(kw_only=True)
class GroupedNorm:
    """The `FusedNorm` of one forward pass. It collects the statistics of every layer.

    The modules' running statistics are left alone: the step updates them, if it was finite.
    """

    group_size: int
    peers: Peers | None = None  # The ranks that each group spans.
    kernels: frozenset[str] = frozenset()  # Those that run in Triton.
    compiled: bool = False
    tiles: str = batch_norm_tiles.DEFAULT_TILES
    folded_stages: tuple[int, ...] = ()
    fold_tiles: str = fold_tiles.DEFAULT_TILES

    def __post_init__(self) -> None:
        self.moments: list[Tensor] = []  # [groups, 2, channels] for each layer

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
                tiles=self.tiles,
                known_sums=known_sums,
                peers=self.peers,
            )
        self.moments += moments
        return activation

    def fold(
        self, x: Tensor, skip: Tensor, block: Bottleneck, next_conv: nn.Conv2d | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        found = folded_block_end(
            _conv_branch(x, block.conv3, block.bn3),
            self.group_size,
            skip if block.downsample is None else _conv_branch(skip, *block.downsample),
            None if next_conv is None else next_conv.weight,
            in_triton="fold" in self.kernels,
            tiles=self.fold_tiles,
        )
        self.moments += found.moments
        return (
            found.y if found.following is None else found.following,
            found.y,
            found.following_sums,
        )


def _conv_branch(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> ConvBranch:
    return ConvBranch(x, conv.weight, norm.weight, norm.bias, conv.stride[0])
