"""`statistics` of `algebra.py` in Triton: one launch in place of fifteen small ones."""

import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON
from mocofast.kernels.batch_norm.tiles import store_pair
from mocofast.kernels.fold.algebra import Statistics
from mocofast.kernels.fold.tiles import add_product, block, load_block, store_block
from mocofast.kernels.launch import launch, loop_bound, operator

_EPSILON = tl.constexpr(EPSILON)


@triton.jit
def statistics_kernel(
    aa_ptr: tl.tensor,
    a_sum_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    r_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    ws_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
) -> None:
    """For one group and a block of its N output channels:

    mu = a_sum / rows       S = aa / rows - mu mu'
    mean = W mu             var = rowsum((W S) * W)
    """
    group = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mean, variance = tl.zeros([BLOCK_N], tl.float32), tl.zeros([BLOCK_N], tl.float32)
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        mu = tl.load(a_sum_ptr + group * K + k, mask=k < K, other=0.0) / rows
        ws = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
        for first_i in range(0, K, BLOCK_INNER):
            i = first_i + tl.arange(0, BLOCK_INNER)
            mu_i = tl.load(a_sum_ptr + group * K + i, mask=i < K, other=0.0) / rows
            aa = load_block(aa_ptr + group * K * K, i, k, K, K)
            covariance = aa / rows - mu_i[:, None] * mu[None, :]
            ws = add_product(ws, load_block(weight_ptr, n, i, N, K).to(tl.float32), covariance)
        w = load_block(weight_ptr, n, k, N, K).to(tl.float32)
        mean += tl.sum(w * mu[None, :], 1)
        variance += tl.sum(ws * w, 1)
        store_block(ws_ptr + group * N * K, n, k, N, K, ws)
        tl.store(mu_ptr + group * K + k, mu, mask=(k < K) & (tl.program_id(0) == 0))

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
    groups, (n, k) = len(aa), weight.shape
    results = [aa.new_empty((groups, *shape)) for shape in ((2, n), (2, n), (n,), (k,), (n, k))]
    block_n = block(n, 64)
    launch(
        statistics_kernel, (triton.cdiv(n, block_n), groups),
        aa, a_sum, weight, gamma, beta, *results, rows, n, loop_bound(k),
        BLOCK_N=block_n, BLOCK_K=block(k, 64), BLOCK_INNER=block(k, 32),
        num_warps=4, num_stages=3, flops=2 * groups * n * k * k,
    )  # fmt: skip
    return results


def statistics(
    aa: Tensor, a_sum: Tensor, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor
) -> Statistics:
    return Statistics(*_statistics(aa, a_sum, rows, weight, gamma, beta))
