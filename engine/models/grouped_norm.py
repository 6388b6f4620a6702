"""BatchNorm over groups of samples, as if each group were on a GPU of its own."""

import torch
from torch import Tensor, nn

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch


class GroupedNorm:
    """The `FusedNorm` of one forward pass. It collects the statistics of every layer.

    The modules' running statistics are left alone: the step updates them, if it was finite.
    """

    def __init__(self, group_size: int, in_triton: bool) -> None:
        self._group_size, self._in_triton = group_size, in_triton
        self._moments: list[Tensor] = []  # [groups, 2, channels] for each layer

    def __call__(
        self,
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
    ) -> tuple[Tensor, Tensor]:
        other: Branch | Tensor | None = shortcut
        if shortcut is not None and shortcut_norm is not None:
            other = Branch(shortcut, shortcut_norm.weight, shortcut_norm.bias)
        branch = Branch(x, norm.weight, norm.bias)
        activation, moments = batch_norm_relu(
            branch, self._group_size, other, pool, in_triton=self._in_triton
        )
        self._moments += moments
        return activation

    def statistics(self) -> Tensor:
        """All layers' means, and then all their variances, each averaged over the groups."""
        return torch.cat(self._moments, dim=2).mean(0).flatten()
