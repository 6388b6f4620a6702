"""Triton kernels for the small matrices in the backward pass of a folded convolution and BatchNorm.

They compute `gradients` of `algebra.py` in three launches, where torch needs thirty small ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.batch_norm.tiles import store_pair
from mocofast.kernels.fold.algebra import Gradients, Statistics, Sums
from mocofast.kernels.fold.tiles import TileShape, add_product, block, load_block, store_block
from mocofast.kernels.launch import launch, loop_bound, operator, tile

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_GRAM_TILE, _GRAM_SPLITS = TileShape(64, 64, 32, warps=4, stages=3), 4


@triton.jit(do_not_specialize=["groups", "splits", "parts", "rows"])
def weight_gradients_kernel(
    ga_ptr: tl.tensor,
    g_sum_ptr: tl.tensor,
    beta_parts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    r_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    ws_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    dgamma_ptr: tl.tensor,
    beta_grad_ptr: tl.tensor,
    times_g_ptr: tl.tensor,
    e_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    """Compute the gradients of a 1 x 1 convolution's weight W and of its BatchNorm's parameters.

    A program takes a few whole rows of W, in every BN group. `ga` (g'a) and `g_sum` (colsum(g)) are
    first added up over their splits. In the notation of `algebra.py`:

        dbeta = g_sum       M = ga - dbeta mu'      dgamma = r rowsum(M * W)
        e = s r dgamma / rows       dw = s M - rows e (W S)       times_g = s W

    `dw` and `dgamma` receive the sums over the BN groups, and `beta_grad` the sum of `beta_parts`.
    Tiles are `[groups, rows of W, K]`.
    """
    channel, column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    n, k = channel[None, :, None], column[None, None, :]
    w = tl.load(weight_ptr + n * K + k, mask=(n < N) & (k < K), other=0.0).to(tl.float32)
    dw, dgammas = (
        tl.zeros([BLOCK_G, BLOCK_N, BLOCK_K], tl.float32),
        tl.zeros([BLOCK_G, BLOCK_N, 1], tl.float32),
    )
    for first_group in range(0, groups, BLOCK_G):
        group = (first_group + tl.arange(0, BLOCK_G)[:, None, None]).to(tl.int64)
        in_vector = (group < groups) & (n < N)
        in_matrix, vector = in_vector & (k < K), group * N + n
        r = tl.load(r_ptr + vector, mask=in_vector, other=0.0)
        s = tl.load(affine_ptr + group * 2 * N + n, mask=in_vector, other=0.0)
        mu = tl.load(mu_ptr + group * K + k, mask=(group < groups) & (k < K), other=0.0)
        ws = tl.load(ws_ptr + vector * K + k, mask=in_matrix, other=0.0)
        ga, dbeta = tl.zeros_like(dw), tl.zeros_like(dgammas)
        for split in tl.range(splits, loop_unroll_factor=4):
            of_split = (group * splits + split) * N + n
            ga += tl.load(ga_ptr + of_split * K + k, mask=in_matrix, other=0.0)
            dbeta += tl.load(g_sum_ptr + of_split, mask=in_vector, other=0.0)

        m = ga - dbeta * mu
        dgamma = r * tl.sum(m * w, 2, keep_dims=True)
        e = s * r * dgamma / rows
        dw += s * m - rows * e * ws
        dgammas += dgamma
        tl.store(times_g_ptr + vector * K + k, s * w, mask=in_matrix)
        tl.store(e_ptr + vector, e, mask=in_vector)
        tl.store(dbeta_ptr + vector, dbeta, mask=in_vector)
    store_block(dw_ptr, channel, column, N, K, tl.sum(dw, 0))
    tl.store(dgamma_ptr + n, tl.sum(dgammas, 0, keep_dims=True), mask=n < N)

    beta_grad = tl.zeros([BLOCK_PARTS, BLOCK_N], tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        beta_grad += load_block(
            beta_parts_ptr, first + tl.arange(0, BLOCK_PARTS), channel, parts, N
        )
    tl.store(beta_grad_ptr + channel, tl.sum(beta_grad, 0), mask=channel < N)


@triton.jit
def weighted_gram_kernel(
    weight_ptr: tl.tensor,
    e_ptr: tl.tensor,
    wew_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one tile of `wew = W.T @ diag(e) @ W`, for the weight W and one BN group's vector e.

    Each program sums over one of SPLITS parts of the rows of W, and writes a partial result.
    """
    slot = tl.program_id(2).to(tl.int64)
    group, split = slot // SPLITS, tl.program_id(2) % SPLITS
    i = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    wew = tl.zeros([BLOCK_K, BLOCK_K], tl.float32)
    for step in range(STEPS):
        n = (split * STEPS + step) * BLOCK_N + tl.arange(0, BLOCK_N)
        e = tl.load(e_ptr + group * N + n, mask=n < N, other=0.0)
        left = tl.trans(load_block(weight_ptr, n, i, N, K)).to(tl.float32)
        wew = add_product(wew, left, e[:, None] * load_block(weight_ptr, n, k, N, K).to(tl.float32))
    store_block(wew_ptr + slot * K * K, i, k, K, K, wew)


@triton.jit(do_not_specialize=["rows"])
def input_terms_kernel(
    wew_ptr: tl.tensor,
    times_g_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    times_a_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SPLITS: tl.constexpr,
    WHOLE_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the matrix, scale and shift that give the gradient of a folded convolution's input.

    That gradient is `(a @ times_a) * scale + shift + g @ times_g`, as in `algebra.py`. A program
    takes one BN group and a block of columns. With `largest` the largest magnitude in each column
    of `wew`, it writes `times_a`, and the scale and shift as `affine`:

        times_a = wew / largest
        affine = -largest, largest (mu' times_a) - (dbeta' times_g) / rows
    """
    group = tl.program_id(1).to(tl.int64)
    i, k = tl.arange(0, WHOLE_K), tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    wew = tl.zeros([WHOLE_K, BLOCK_K], tl.float32)
    for split in tl.static_range(SPLITS):
        wew += load_block(wew_ptr + (group * SPLITS + split) * K * K, i, k, K, K)
    largest = tl.maximum(tl.max(tl.abs(wew), 0), _TINY)
    times_a = (wew / largest[None, :]).to(times_a_ptr.dtype.element_ty)
    store_block(times_a_ptr + group * K * K, i, k, K, K, times_a)
    mu = tl.load(mu_ptr + group * K + i, mask=i < K, other=0.0)

    of_g = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for first in range(0, N, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        dbeta = tl.load(dbeta_ptr + group * N + n, mask=n < N, other=0.0)
        of_g += dbeta[:, None] * load_block(times_g_ptr + group * N * K, n, k, N, K).to(tl.float32)
    shift = largest * tl.sum(mu[:, None] * times_a.to(tl.float32), 0) - tl.sum(of_g, 0) / rows
    store_pair(affine_ptr, group, k, K, -largest, shift)


@operator()
def _gradients(
    ga: Tensor,
    g_sum: Tensor,
    beta_parts: Tensor,
    rows: int,
    weight: Tensor,
    affine: Tensor,
    r: Tensor,
    mu: Tensor,
    ws: Tensor,
) -> list[Tensor]:
    groups, splits, n, k = ga.shape
    dw, dgamma, beta_grad = weight.new_empty((n, k)), ga.new_empty(n), ga.new_empty(n)
    times_g, times_a = weight.new_empty((groups, n, k)), weight.new_empty((groups, k, k))
    e, dbeta, input_affine = torch.empty_like(r), torch.empty_like(r), ga.new_empty((groups, 2, k))

    whole_k = triton.next_power_of_2(k)
    block_n = block(n, on_gpu=1, interpreted=128)
    launch(
        weight_gradients_kernel, (triton.cdiv(n, block_n),),
        ga, g_sum, beta_parts, weight, affine, r, mu, ws, dw, dgamma, beta_grad, times_g, e, dbeta,
        *map(loop_bound, (groups, splits, len(beta_parts))), rows, n, k,
        BLOCK_G=tile(max(1, min(8, 2048 // whole_k)), 2), BLOCK_N=block_n, BLOCK_K=whole_k,
        BLOCK_PARTS=tile(512, 8), num_warps=4, maxnreg_on_sm_100=255,
    )  # fmt: skip
    side, block_n = block(k, _GRAM_TILE.columns), block(n, _GRAM_TILE.inner)
    parts = tile(_GRAM_SPLITS, interpreted=2)
    wew = ga.new_empty((groups, parts, k, k))
    launch(
        weighted_gram_kernel, (triton.cdiv(k, side), triton.cdiv(k, side), groups * parts),
        weight, e, wew, n, k, SPLITS=parts, STEPS=triton.cdiv(n, parts * block_n),
        BLOCK_N=block_n, BLOCK_K=side, num_warps=_GRAM_TILE.warps,
        num_stages=_GRAM_TILE.stages, flops=2 * groups * n * k * k,
    )  # fmt: skip
    columns = block(k, 16, 128)
    launch(
        input_terms_kernel, (triton.cdiv(k, columns), groups),
        wew, times_g, dbeta, mu, times_a, input_affine, rows, loop_bound(n), k,
        SPLITS=parts, WHOLE_K=whole_k, BLOCK_N=block(n, 512), BLOCK_K=columns, num_warps=8,
    )  # fmt: skip
    return [dw, dgamma, beta_grad, times_g, times_a, input_affine]


def gradients(
    of_g: Sums, beta_parts: Tensor, rows: int, weight: Tensor, forward: Statistics
) -> Gradients:
    small = forward.affine, forward.r, forward.mu, forward.ws
    return Gradients(*_gradients(*of_g, beta_parts, rows, weight, *small))
