"""The tiling and the load and store helpers that the Triton BatchNorm kernels share.

The kernels see an activation as `[groups, rows, channels]`, where a group is a BatchNorm group and
a row is one pixel of one sample. Channels-last memory already has that layout, so no kernel needs a
copy. A split is the part of a group's rows that one program handles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import MULTIPROCESSORS, loop_bound, tile

_PROGRAMS_WANTED = 4 * MULTIPROCESSORS


class TileShape(NamedTuple):
    rows: int
    channels: int
    # Whether a layer's second pass goes in reverse order, so that it starts with the data that the
    # first pass read last, which may still be in the cache.
    turns_back: bool = False


# The first tile shape is the default. The tuner tries the others.
TILE_SHAPES = {
    "64 x 64": TileShape(64, 64),
    "64 x 64, turning back": TileShape(64, 64, turns_back=True),
    "32 x 64": TileShape(32, 64),
    "16 x 256": TileShape(16, 256),
}
DEFAULT_TILES = next(iter(TILE_SHAPES))


class Tiling(NamedTuple):
    """The division of a `[groups, rows, channels]` activation among a BatchNorm kernel's programs.

    Each program covers one block of channels, and `steps` consecutive blocks of one BN group's
    rows.
    """

    groups: int
    rows: int
    channels: int
    block_rows: int
    block_channels: int
    steps: int

    @classmethod
    def of(cls, x: Tensor, groups: int, shape: TileShape, most_steps: int) -> "Tiling":
        samples, channels, height, width = x.shape
        if channels % 8:
            raise ValueError(f"the ReLU gate packs 8 channels a byte, but there are {channels}")
        rows = samples // groups * height * width
        # If the layer has fewer channels than the tile, the tile gets more rows instead.
        columns = min(shape.channels, max(64, triton.next_power_of_2(channels)))
        block_rows = tile(
            on_gpu=shape.rows * shape.channels // columns,
            interpreted=min(1024, triton.next_power_of_2(rows)),
        )
        block_channels = tile(columns, interpreted=min(512, triton.next_power_of_2(channels)))
        tiles = groups * triton.cdiv(rows, block_rows) * triton.cdiv(channels, block_channels)
        steps = min(most_steps, tiles // tile(on_gpu=_PROGRAMS_WANTED, interpreted=4))
        steps = max(1, min(steps, triton.cdiv(rows, block_rows)))
        return cls(groups, rows, channels, block_rows, block_channels, steps)

    @classmethod
    def for_sums(cls, x: Tensor, groups: int, tiles: str) -> "Tiling":
        """Return the tiling for a kernel that sums `x` over its rows.

        Each program takes up to 64 tiles, to spread the cost of the reduction with which it ends.
        """
        return cls.of(x, groups, TILE_SHAPES[tiles], most_steps=64)

    @classmethod
    def for_elements(cls, x: Tensor, groups: int, tiles: str) -> "Tiling":
        """Return the tiling for an elementwise kernel over `x`.

        Each program takes up to 8 tiles, which share one load of the per-channel coefficients.
        """
        return cls.of(x, groups, TILE_SHAPES[tiles], most_steps=8)

    @property
    def splits(self) -> int:
        """The number of parts into which a BN group's rows are split, one part for each program."""
        splits: int = triton.cdiv(self.rows, self.steps * self.block_rows)
        return splits

    @property
    def grid(self) -> tuple[int, int]:
        return self.splits * triton.cdiv(self.channels, self.block_channels), self.groups

    @property
    def sizes(self) -> tuple[Any, int, int]:
        return loop_bound(self.steps), self.rows, self.channels

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_R": self.block_rows, "BLOCK_C": self.block_channels, "num_warps": 8}


@triton.jit
def locate(
    channels: tl.tensor, BLOCK_C: tl.constexpr, BACKWARDS: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's BN group, its split (part) of that group's rows, and its first channel.

    Neighbouring programs read adjacent memory. BACKWARDS reverses the order of the programs.
    """
    program, group = tl.program_id(0), tl.program_id(1)
    if BACKWARDS:
        program, group = tl.num_programs(0) - 1 - program, tl.num_programs(1) - 1 - group
    columns = tl.cdiv(channels, BLOCK_C)
    return group.to(tl.int64), program // columns, program % columns * BLOCK_C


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
    """Return the element offsets and the bounds mask of one tile of `[groups, rows, columns]`.

    `group` must be a 64-bit integer, which makes the offsets 64-bit too.
    """
    row = row_block * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = first_column + tl.arange(0, BLOCK_C)[None, :]
    return (group * rows + row) * columns + column, (row < rows) & (column < columns)


@triton.jit
def load_pair(
    pointer: tl.tensor, index: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load and return `array[index, 0, channel]` and `array[index, 1, channel]`.

    `pointer` is the address of the array, which is `[..., 2, channels]`.
    """
    at, inside = pointer + index * 2 * channels + channel, channel < channels
    return tl.load(at, mask=inside, other=0.0), tl.load(at + channels, mask=inside, other=0.0)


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
def store_gate(
    gate_ptr: tl.tensor,
    y: tl.tensor,
    group: tl.tensor,
    row_block: tl.tensor,
    first_channel: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> None:
    """Store one tile of the ReLU's mask for the backward pass: one bit per element, set if y > 0.

    The mask, `gate`, is uint8 `[groups, rows, channels / 8]`.
    """
    BLOCK_R: tl.constexpr = y.shape[0]
    BYTES: tl.constexpr = y.shape[1] // 8
    bits = (y > 0).to(tl.int32) << (tl.arange(0, 8 * BYTES) % 8)[None, :]
    packed = tl.sum(tl.reshape(bits, [BLOCK_R, BYTES, 8]), 2).to(tl.uint8)
    at, inside = tile_at(group, row_block, first_channel // 8, rows, channels // 8, BLOCK_R, BYTES)
    tl.store(gate_ptr + at, packed, mask=inside)


@triton.jit
def through_gate(
    gate_ptr: tl.tensor,
    grad: tl.tensor,
    group: tl.tensor,
    row_block: tl.tensor,
    first_channel: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """Return a tile of `grad`, zeroed wherever the ReLU's output was not positive.

    `gate_ptr` points to the ReLU's bit mask, which the forward pass saved.
    """
    BLOCK_R: tl.constexpr = grad.shape[0]
    BYTES: tl.constexpr = grad.shape[1] // 8
    at, inside = tile_at(group, row_block, first_channel // 8, rows, channels // 8, BLOCK_R, BYTES)
    packed = tl.load(gate_ptr + at, mask=inside, other=0).to(tl.int32)
    bits = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    return tl.where(tl.reshape(bits, [BLOCK_R, 8 * BYTES]) != 0, grad, 0.0)
