"""What the BatchNorm kernels share: the tiling of `[groups, rows, channels]`, and the moments.

A row is one pixel of one sample. Channels-last memory already is that array, so no kernel needs
a layout copy. `rstd` is 1 / sqrt(variance + epsilon).
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON
from mocofast.kernels.launch import MULTIPROCESSORS, launch, tile

_EPSILON = tl.constexpr(EPSILON)


class Tiling(NamedTuple):
    """Program `(tile, group)` covers one block of channels and one or more blocks of rows."""

    groups: int
    rows: int
    channels: int
    block_rows: int
    block_channels: int

    @classmethod
    def of(cls, x: Tensor, groups: int, block_rows: int = 64) -> "Tiling":
        samples, channels, height, width = x.shape
        if channels % 8:
            raise ValueError(f"the ReLU gate packs 8 channels a byte, but there are {channels}")
        rows = samples // groups * height * width
        return cls(
            groups,
            rows,
            channels,
            block_rows=tile(on_gpu=block_rows, interpreted=min(1024, triton.next_power_of_2(rows))),
            block_channels=tile(on_gpu=64, interpreted=min(512, triton.next_power_of_2(channels))),
        )

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_R": self.block_rows, "BLOCK_C": self.block_channels, "num_warps": 8}

    @property
    def row_blocks(self) -> int:
        return math.ceil(self.rows / self.block_rows)

    @property
    def splits(self) -> int:
        """Programs that share a group's sum: enough to fill the GPU even with a single group."""
        columns, groups = self.grid(1)
        programs_wanted = tile(on_gpu=4 * MULTIPROCESSORS, interpreted=4)
        return min(self.row_blocks, max(1, programs_wanted // (columns * groups)))

    def grid(self, row_programs: int) -> tuple[int, int]:
        return row_programs * triton.cdiv(self.channels, self.block_channels), self.groups

    def new_partial_sums(self, like: Tensor) -> Tensor:
        return like.new_empty((self.groups, self.splits, 2, self.channels), dtype=torch.float32)

    def merge(self, partial_sums: Tensor, shifted_by: Tensor | None = None) -> Tensor:
        """Add up the splits. Sums of values `shifted_by` their first row become moments."""
        merged = partial_sums.new_empty((self.groups, 2, self.channels))
        block = tile(on_gpu=16, interpreted=self.block_channels)
        launch(
            merge_sums_kernel, (triton.cdiv(self.channels, block), self.groups),
            partial_sums, shifted_by, merged, self.splits, self.rows, self.channels,
            BLOCK_S=tile(on_gpu=128, interpreted=4), BLOCK_C=block, num_warps=4,
        )  # fmt: skip
        return merged


@triton.jit
def locate(channels: tl.tensor, BLOCK_C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's group, row block and first channel. Neighbours read adjacent memory."""
    columns = tl.cdiv(channels, BLOCK_C)
    tile_id = tl.program_id(0)
    return tl.program_id(1).to(tl.int64), tile_id // columns, tile_id % columns * BLOCK_C


@triton.jit
def tile_at(
    group: tl.tensor,
    row_block: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of a tile. `group` is 64-bit, and so the offsets are."""
    row = row_block.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = first_column + tl.arange(0, BLOCK_C)[None, :]
    return (group * rows + row) * columns + column, (row < rows) & (column < columns)


@triton.jit
def load_pair(
    pointer: tl.tensor, index: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Entry `index` of a `[..., 2, channels]` array."""
    at = pointer + index * 2 * channels + channel
    return tl.load(at, mask=channel < channels, other=0.0), tl.load(
        at + channels, mask=channel < channels, other=0.0
    )


@triton.jit
def store_pair(
    pointer: tl.tensor,
    index: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    at = pointer + index * 2 * channels + channel
    tl.store(at, first, mask=channel < channels)
    tl.store(at + channels, second, mask=channel < channels)


@triton.jit
def load_moments(
    pointer: tl.tensor, group: tl.tensor, channel: tl.tensor, rows: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A group's mean and reciprocal standard deviation."""
    mean, unbiased_variance = load_pair(pointer, group, channel, channels)
    return mean, tl.rsqrt(unbiased_variance * ((rows - 1) / rows) + _EPSILON)


@triton.jit
def load_affine(
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The three rows of `(x - mean) * scale + bias`."""
    mean, rstd = load_moments(moments_ptr, group, channel, rows, channels)
    scale = rstd * tl.load(weight_ptr + channel, mask=channel < channels, other=0.0)
    return mean, scale, tl.load(bias_ptr + channel, mask=channel < channels, other=0.0)


@triton.jit
def merge_sums_kernel(
    partial_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Sums `partial` `[groups, splits, 2, channels]` over its splits, into the pair (a, b).

    With a `shift`, that pair becomes the moments:

        mean = shift + a / rows
        unbiased variance = (b - a * a / rows) / (rows - 1)
    """
    group, _, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    firsts = tl.zeros([BLOCK_S, BLOCK_C], tl.float32)
    seconds = tl.zeros([BLOCK_S, BLOCK_C], tl.float32)
    done = 0
    while done < splits:
        split = done + tl.arange(0, BLOCK_S)[:, None]
        at = partial_ptr + (group * splits + split) * 2 * channels + channel[None, :]
        inside = (split < splits) & (channel[None, :] < channels)
        firsts += tl.load(at, mask=inside, other=0.0)
        seconds += tl.load(at + channels, mask=inside, other=0.0)
        done += BLOCK_S
    first, second = tl.sum(firsts, 0), tl.sum(seconds, 0)
    if shift_ptr is not None:
        shift = tl.load(
            shift_ptr + group * rows * channels + channel, mask=channel < channels, other=0.0
        )
        second = tl.maximum(second - first * (first / rows), 0.0, tl.PropagateNan.ALL) / (rows - 1)
        first = shift.to(tl.float32) + first / rows
    store_pair(merged_ptr, group, channel, channels, first, second)
