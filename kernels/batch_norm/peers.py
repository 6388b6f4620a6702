"""Support for BatchNorm groups that span several ranks, as in SyncBatchNorm.

`Peers` is the interface to those ranks, and `merge_ranks` combines their means and variances.
"""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import load_pair, locate, store_pair
from mocofast.kernels.launch import launch, operator, tile


class Peers(Protocol):
    """The ranks that share BatchNorm statistics, with the collective operations between them.

    Each rank holds an equal part of every BN group.
    """

    @property
    def size(self) -> int: ...

    def gather(self, local: Tensor) -> Tensor:
        """Return every rank's `local` tensor, concatenated along dimension 0 in rank order."""

    def mean(self, local: Tensor) -> Tensor: ...


@triton.jit(do_not_specialize=["ranks", "groups"])
def merge_ranks_kernel(
    gathered_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ranks: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    epsilon: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Combine the ranks' BatchNorm statistics into those of one whole BN group.

    `gathered` `[ranks, groups, 2, C]` holds each rank's mean m and unbiased variance v over its own
    `rows` pixels:

        mean = sum(m) / ranks
        deviations = sum((rows - 1) v + rows (m - mean)^2)

    The results are `moments` and `scales` as in `merge_moments_kernel`, for ranks * rows pixels.
    """
    group, _, first_channel = locate(channels, BLOCK_C)
    channel = first_channel + tl.arange(0, BLOCK_C)
    # Means are taken relative to rank 0's, so that their squares do not cancel.
    origin, _unused = load_pair(gathered_ptr, group, channel, channels)
    offsets, squares = tl.zeros([BLOCK_C], tl.float32), tl.zeros([BLOCK_C], tl.float32)
    done = 0
    while done < ranks:
        rank = done + tl.arange(0, BLOCK_R)[:, None]
        at = gathered_ptr + (rank * groups + group) * 2 * channels + channel[None, :]
        inside = (rank < ranks) & (channel[None, :] < channels)
        offset = tl.where(inside, tl.load(at, mask=inside, other=0.0) - origin[None, :], 0.0)
        variance = tl.load(at + channels, mask=inside, other=0.0)
        offsets += tl.sum(offset, 0)
        squares += tl.sum((rows - 1) * variance + rows * offset * offset, 0)
        done += BLOCK_R
    count = ranks.to(tl.float32) * rows
    shift = offsets / ranks
    deviations = tl.maximum(squares - count * shift * shift, 0.0, tl.PropagateNan.ALL)
    rstd = tl.rsqrt(deviations / count + epsilon)
    weight = tl.load(weight_ptr + channel, mask=channel < channels, other=0.0)
    store_pair(moments_ptr, group, channel, channels, origin + shift, deviations / (count - 1))
    store_pair(scales_ptr, group, channel, channels, rstd, rstd * weight)


@operator()
def merge_ranks(
    gathered: Tensor, weight: Tensor, rows: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Combine the ranks' BatchNorm statistics, and return each BN group's `moments` and `scales`.

    `gathered` `[ranks, groups, 2, C]` holds each rank's mean and unbiased variance over `rows`
    pixels. Both results are `[groups, 2, C]`: `moments` is the overall mean and unbiased variance,
    and `scales` is 1 / std and weight / std.
    """
    ranks, groups, _, channels = gathered.shape
    moments, scales = (gathered.new_empty((groups, 2, channels)) for _ in range(2))
    block = tile(on_gpu=32, interpreted=min(512, triton.next_power_of_2(channels)))
    launch(
        merge_ranks_kernel, (triton.cdiv(channels, block), groups),
        gathered, weight, moments, scales, ranks, groups, rows, channels, epsilon,
        BLOCK_R=tile(on_gpu=32, interpreted=2), BLOCK_C=block, num_warps=4,
    )  # fmt: skip
    return moments, scales
