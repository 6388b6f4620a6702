"""`gradients` of `algebra.py` in Triton: three launches in place of thirty small ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import load_pair, store_pair
from mocofast.kernels.fold.algebra import Gradients, Statistics
from mocofast.kernels.fold.tiles import add_product, block, load_block, store_block
from mocofast.kernels.launch import launch, loop_bound, operator

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def weight_gradients_kernel(
    ga_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    r_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    ws_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    dgamma_ptr: tl.tensor,
    e_ptr: tl.tensor,
    of_g_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """For one group and a few whole rows of W:

    M = ga - dbeta mu'      dgamma = r rowsum(M * W)      e = s r dgamma / rows
    dw = s M - rows e (W S)                               of_g = s W
    """
    group = tl.program_id(1).to(tl.int64)
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    vector, matrix = group * N + n, group * N * K
    dbeta = tl.load(dbeta_ptr + vector, mask=n < N, other=0.0)
    r = tl.load(r_ptr + vector, mask=n < N, other=0.0)
    s, _ = load_pair(affine_ptr, group, n, N)
    mu = tl.load(mu_ptr + group * K + k, mask=k < K, other=0.0)
    w = load_block(weight_ptr, n, k, N, K).to(tl.float32)

    m = load_block(ga_ptr + matrix, n, k, N, K) - dbeta[:, None] * mu[None, :]
    dgamma = r * tl.sum(m * w, 1)
    e = s * r * dgamma / rows
    dw = s[:, None] * m - rows * e[:, None] * load_block(ws_ptr + matrix, n, k, N, K)
    store_block(dw_ptr + matrix, n, k, N, K, dw)
    store_block(of_g_ptr + matrix, n, k, N, K, s[:, None] * w)
    tl.store(dgamma_ptr + vector, dgamma, mask=n < N)
    tl.store(e_ptr + vector, e, mask=n < N)


@triton.jit
def weighted_gram_kernel(
    weight_ptr: tl.tensor,
    e_ptr: tl.tensor,
    wew_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of a group's wew = W' (e W)."""
    group = tl.program_id(2).to(tl.int64)
    i = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    wew = tl.zeros([BLOCK_K, BLOCK_K], tl.float32)
    for first_n in range(0, N, BLOCK_N):
        n = first_n + tl.arange(0, BLOCK_N)
        e = tl.load(e_ptr + group * N + n, mask=n < N, other=0.0)
        left = tl.trans(load_block(weight_ptr, n, i, N, K)).to(tl.float32)
        wew = add_product(wew, left, e[:, None] * load_block(weight_ptr, n, k, N, K).to(tl.float32))
    store_block(wew_ptr + group * K * K, i, k, K, K, wew)


@triton.jit
def input_terms_kernel(
    wew_ptr: tl.tensor,
    of_g_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    of_a_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """For one group and a block of columns, with `largest` the largest size in a column of wew:

    of_a = wew / largest
    affine = -largest, largest (mu' of_a) - (dbeta' of_g) / rows
    """
    group = tl.program_id(1).to(tl.int64)
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    wew_at = wew_ptr + group * K * K
    largest = tl.full([BLOCK_K], _TINY, tl.float32)
    for first in range(0, K, BLOCK_ROWS):
        wew = load_block(wew_at, first + tl.arange(0, BLOCK_ROWS), k, K, K)
        largest = tl.maximum(largest, tl.max(tl.abs(wew), 0))

    shift = tl.zeros([BLOCK_ROWS, BLOCK_K], tl.float32)
    for first in range(0, K, BLOCK_ROWS):
        i = first + tl.arange(0, BLOCK_ROWS)
        of_a = (load_block(wew_at, i, k, K, K) / largest[None, :]).to(of_a_ptr.dtype.element_ty)
        store_block(of_a_ptr + group * K * K, i, k, K, K, of_a)
        mu = tl.load(mu_ptr + group * K + i, mask=i < K, other=0.0)
        shift += largest[None, :] * mu[:, None] * of_a.to(tl.float32)
    for first in range(0, N, BLOCK_ROWS):
        n = first + tl.arange(0, BLOCK_ROWS)
        dbeta = tl.load(dbeta_ptr + group * N + n, mask=n < N, other=0.0)
        of_g = load_block(of_g_ptr + group * N * K, n, k, N, K).to(tl.float32)
        shift -= dbeta[:, None] / rows * of_g
    store_pair(affine_ptr, group, k, K, -largest, tl.sum(shift, 0))


@operator()
def _gradients(
    ga: Tensor,
    dbeta: Tensor,
    rows: int,
    weight: Tensor,
    affine: Tensor,
    r: Tensor,
    mu: Tensor,
    ws: Tensor,
) -> list[Tensor]:
    groups, n, k = ga.shape
    dw, dgamma, e = torch.empty_like(ga), torch.empty_like(dbeta), torch.empty_like(dbeta)
    of_g, of_a = weight.new_empty((groups, n, k)), weight.new_empty((groups, k, k))
    wew, input_affine = ga.new_empty((groups, k, k)), ga.new_empty((groups, 2, k))

    whole_row = triton.next_power_of_2(k)
    block_n = block(n, on_gpu=max(1, 2048 // whole_row))
    launch(
        weight_gradients_kernel, (triton.cdiv(n, block_n), groups),
        ga, dbeta, weight, affine, r, mu, ws, dw, dgamma, e, of_g, rows, n, k,
        BLOCK_N=block_n, BLOCK_K=whole_row, num_warps=4,
    )  # fmt: skip
    side = block(k, 64)
    launch(
        weighted_gram_kernel, (triton.cdiv(k, side), triton.cdiv(k, side), groups),
        weight, e, wew, loop_bound(n), k,
        BLOCK_N=block(n, 32), BLOCK_K=side, num_warps=4, num_stages=3, flops=2 * groups * n * k * k,
    )  # fmt: skip
    columns = block(k, 16)
    launch(
        input_terms_kernel, (triton.cdiv(k, columns), groups),
        wew, of_g, dbeta, mu, of_a, input_affine, rows, loop_bound(n), loop_bound(k),
        BLOCK_ROWS=block(n, 256), BLOCK_K=columns, num_warps=4,
    )  # fmt: skip
    return [dw, dgamma, of_g, of_a, input_affine]


def gradients(
    ga: Tensor, dbeta: Tensor, rows: int, weight: Tensor, forward: Statistics
) -> Gradients:
    small = forward.affine, forward.r, forward.mu, forward.ws
    return Gradients(*_gradients(ga, dbeta, rows, weight, *small))
