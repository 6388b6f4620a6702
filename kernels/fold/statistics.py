"""Triton kernels that derive BatchNorm's statistics from the input of the convolution before it.

They compute `statistics` of `algebra.py` in two launches, where torch needs seventeen small ones.
"""

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON
from mocofast.kernels.batch_norm.tiles import store_pair
from mocofast.kernels.fold.algebra import Statistics, Sums
from mocofast.kernels.fold.tiles import TileShape, add_product, block, load_block, store_block
from mocofast.kernels.launch import launch, loop_bound, operator, tile

_EPSILON = tl.constexpr(EPSILON)
_TILE = TileShape(64, 128, 32, warps=8, stages=3)


@triton.jit(do_not_specialize=["splits", "rows"])
def covariance_kernel(
    aa_ptr: tl.tensor,
    a_sum_ptr: tl.tensor,
    covariance_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute a few whole rows of the covariance S of one BN group's input `a`, and its mean mu.

    `aa` holds partial sums of a'a, where ' transposes, and `a_sum` partial column sums of `a`. Both
    are first added up over their splits:

        mu = a_sum / rows       S = aa / rows - mu mu'
    """
    group = tl.program_id(1).to(tl.int64)
    i, k = tl.program_id(0) * BLOCK_I + tl.arange(0, BLOCK_I), tl.arange(0, BLOCK_K)
    aa = tl.zeros([BLOCK_S, BLOCK_I, BLOCK_K], tl.float32)
    sum_i, sum_k = (
        tl.zeros([BLOCK_S, BLOCK_I], tl.float32),
        tl.zeros([BLOCK_S, BLOCK_K], tl.float32),
    )
    for first in range(0, splits, BLOCK_S):
        split = first + tl.arange(0, BLOCK_S)
        sum_i += load_block(a_sum_ptr + group * splits * K, split, i, splits, K)
        sum_k += load_block(a_sum_ptr + group * splits * K, split, k, splits, K)
        at = (split[:, None, None] * K + i[None, :, None]) * K + k[None, None, :]
        inside = (split[:, None, None] < splits) & (i[None, :, None] < K) & (k[None, None, :] < K)
        aa += tl.load(aa_ptr + group * splits * K * K + at, mask=inside, other=0.0)
    mu_i, mu_k = tl.sum(sum_i, 0) / rows, tl.sum(sum_k, 0) / rows
    covariance = tl.sum(aa, 0) / rows - mu_i[:, None] * mu_k[None, :]
    store_block(covariance_ptr + group * K * K, i, k, K, K, covariance)
    tl.store(mu_ptr + group * K + i, mu_i, mask=i < K)


@triton.jit(do_not_specialize=["rows"])
def statistics_kernel(
    covariance_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    r_ptr: tl.tensor,
    ws_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """Compute BatchNorm's statistics for a 1 x 1 convolution's output, from those of its input.

    A program takes one BN group and a block of the N output channels. With the weight W, and the
    input's mean mu and covariance S: mean = W mu, and var = rowsum((W S) * W). It also writes
    BatchNorm's scale and shift to `affine`, r = 1 / sqrt(var + eps), and W S.
    """
    group = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mean, variance = tl.zeros([BLOCK_N], tl.float32), tl.zeros([BLOCK_N], tl.float32)
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        ws = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
        for first_i in range(0, K, BLOCK_INNER):
            i = first_i + tl.arange(0, BLOCK_INNER)
            # Tensor cores take fp32 only with the summed index contiguous in memory. S is
            # symmetric, so its transposed block can be loaded instead.
            covariance = tl.trans(load_block(covariance_ptr + group * K * K, k, i, K, K))
            ws = add_product(ws, load_block(weight_ptr, n, i, N, K).to(tl.float32), covariance)
        w = load_block(weight_ptr, n, k, N, K).to(tl.float32)
        mean += tl.sum(w * tl.load(mu_ptr + group * K + k, mask=k < K, other=0.0)[None, :], 1)
        variance += tl.sum(ws * w, 1)
        store_block(ws_ptr + group * N * K, n, k, N, K, ws)

    variance = tl.maximum(variance, 0.0, tl.PropagateNan.ALL)
    r = tl.rsqrt(variance + _EPSILON)
    s = r * tl.load(gamma_ptr + n, mask=n < N, other=0.0)
    beta = tl.load(beta_ptr + n, mask=n < N, other=0.0)
    store_pair(moments_ptr, group, n, N, mean, variance * (rows / (rows - 1)))
    store_pair(affine_ptr, group, n, N, s, beta - mean * s)
    tl.store(r_ptr + group * N + n, r, mask=n < N)


@operator()
def _statistics(
    aa: Tensor, a_sum: Tensor, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor
) -> list[Tensor]:
    (groups, splits), (n, k) = aa.shape[:2], weight.shape
    shapes = (2, n), (2, n), (n,), (k,), (n, k), (k, k)
    moments, affine, r, mu, ws, covariance = (aa.new_empty((groups, *shape)) for shape in shapes)

    whole_row = triton.next_power_of_2(k)
    # A narrower input has more splits, so more of them are loaded at once.
    block_s, block_i = tile(max(1, 1024 // whole_row), 2), tile(2, min(128, whole_row))
    launch(
        covariance_kernel, (triton.cdiv(k, block_i), groups),
        aa, a_sum, covariance, mu, loop_bound(splits), rows, k,
        BLOCK_S=block_s, BLOCK_I=block_i, BLOCK_K=whole_row, num_warps=4,
    )  # fmt: skip
    block_n = block(n, _TILE.rows)
    launch(
        statistics_kernel, (triton.cdiv(n, block_n), groups),
        covariance, mu, weight, gamma, beta, moments, affine, r, ws, rows, n, loop_bound(k),
        BLOCK_N=block_n, BLOCK_K=block(k, _TILE.columns), BLOCK_INNER=block(k, _TILE.inner),
        num_warps=_TILE.warps, num_stages=_TILE.stages, flops=2 * groups * n * k * k,
    )  # fmt: skip
    return [moments, affine, r, mu, ws]


def statistics(of_a: Sums, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor) -> Statistics:
    return Statistics(*_statistics(*of_a, rows, weight, gamma, beta))
