"""The fold's algebra, in plain torch. The Triton kernels beside this file compute the same.

A 1 x 1 convolution is linear, so the statistics of its output follow from those of its input.
In a bottleneck that input is four times narrower, and the wide tensor between the convolution and
its BatchNorm never has to exist, forward or backward.

For one BatchNorm group, `a` is the input `[R, K]` with a row for each pixel, `W` the weight
`[N, K]`, and `g` the gradient `[R, N]` of BatchNorm's output. A vector of length N scales the rows
of a matrix `[N, K]`, and ' transposes. In the code, everything but the weights has the groups G
as its first dimension.

    mu = colsum(a) / R          S = a'a / R - mu mu'          the input's mean and covariance
    mean = W mu                 var = rowsum((W S) * W)       the output's
    r = 1 / sqrt(var + eps)     s = gamma r
    bn(a W') = (a W') s + (beta - mean s)

    dbeta = colsum(g)           M = g'a - dbeta mu'
    dgamma = r rowsum(M * W)    e = s r dgamma / R
    dW = s M - R e (W S)
    da = (g - dbeta / R) (s W) - (a - mu) (W' (e W))

Only `a` and `g` are large. They appear in two kinds of product: `outer_products` over their
rows, and `multiply` by a small matrix. The small matrices stay in fp32 until they meet a large one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.reference import EPSILON


class Statistics(NamedTuple):
    moments: Tensor  # [G, 2, N]: mean and unbiased variance
    affine: Tensor  # [G, 2, N]: BatchNorm as a scale and a shift of a W'
    r: Tensor  # [G, N]
    mu: Tensor  # [G, K]
    ws: Tensor  # [G, N, K]


class Gradients(NamedTuple):
    """`da = g @ of_g + (a @ of_a) * scale + shift`, with scale and shift from `affine`."""

    weight: Tensor  # [G, N, K]
    gamma: Tensor  # [G, N]
    of_g: Tensor  # [G, N, K], in the activations' dtype
    of_a: Tensor  # [G, K, K], likewise
    affine: Tensor  # [G, 2, K]


class Term(NamedTuple):
    """`(rows @ matrix) * scale + shift`."""

    rows: Tensor  # [G, R, inner]
    matrix: Tensor  # [G, inner, columns], or without G if all groups share it
    affine: Tensor | None = None  # [G, 2, columns]: scale and shift


def statistics(
    aa: Tensor, a_sum: Tensor, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor
) -> Statistics:
    """The forward pass's small part, from `aa` = a'a and `a_sum` = colsum(a)."""
    w = weight.to(aa.dtype)
    mu = a_sum / rows
    covariance = aa / rows - mu[:, :, None] * mu[:, None, :]
    ws = w @ covariance
    mean = mu @ w.T
    variance = (ws * w).sum(2).clamp_min(0)  # Rounding can leave a constant channel below zero.
    r = (variance + EPSILON).rsqrt()
    s = gamma * r
    moments = torch.stack([mean, variance * rows / (rows - 1)], dim=1)
    return Statistics(moments, torch.stack([s, beta - mean * s], dim=1), r, mu, ws)


def gradients(
    ga: Tensor, dbeta: Tensor, rows: int, weight: Tensor, forward: Statistics
) -> Gradients:
    """The backward pass's small part, from `ga` = g'a and `dbeta` = colsum(g)."""
    w, r, mu, s = weight.to(ga.dtype), forward.r, forward.mu, forward.affine[:, 0]
    m = ga - dbeta[:, :, None] * mu[:, None, :]
    dgamma = r * (m * w).sum(2)
    e = s * r * dgamma / rows
    dw = s[:, :, None] * m - rows * e[:, :, None] * forward.ws

    of_g = (s[:, :, None] * w).to(weight.dtype)
    wew = w.T @ (e[:, :, None] * w)
    # Its entries are far too small for fp16, so each column is stored relative to its largest.
    largest = wew.abs().amax(1).clamp_min(torch.finfo(wew.dtype).tiny)
    of_a = (wew / largest[:, None, :]).to(weight.dtype)
    # From the matrices as they were rounded, so that a large mean of `a` or `g` cancels exactly.
    shift = largest * _row_times(mu, of_a) - _row_times(dbeta / rows, of_g)
    return Gradients(dw, dgamma, of_g, of_a, torch.stack([-largest, shift], dim=1))


def _row_times(row: Tensor, matrix: Tensor) -> Tensor:
    return (row[:, :, None] * matrix).sum(1)


def outer_products(left: Tensor, right: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`left' right` and `colsum(left)` for each group. With no `right`, it is `left' left`."""
    left = _widened(left)
    return left.mT @ (left if right is None else _widened(right)), left.sum(1)


class Product(NamedTuple):
    values: Tensor  # [G, R, columns], in the activations' dtype
    gate: Tensor | None = None  # Where a ReLU's output is positive.
    sums: Tensor | None = None  # [G, parts, columns]: colsum of a gradient, before it is rounded
    moment_sums: Tensor | None = None  # The `known_sums` of `batch_norm_relu`.


def multiply(
    terms: Sequence[Term],
    addend: Tensor | None = None,
    *,
    relu: bool = False,
    keep_gate: bool = False,
    gate: Tensor | None = None,
    keep_moment_sums: bool = False,
) -> Product:
    """The sum of the `terms` and the `addend`, then through a ReLU or back through its `gate`.

    Only Triton keeps moment sums, since torch's BatchNorm could not use them.
    """
    total = None if addend is None else _widened(addend)
    for rows, matrix, affine in terms:
        term = _widened(rows) @ _widened(matrix)
        if affine is not None:
            term = torch.addcmul(affine[:, 1:], term, affine[:, :1], out=term)
        total = term if total is None else term.add_(total)
    assert total is not None
    if relu:
        total = total.relu()
    sums = None
    if gate is not None:
        total = torch.where(gate, total, 0)
        sums = total.sum(1, keepdim=True)
    dtype = terms[0].rows.dtype if addend is None else addend.dtype
    return Product(total.to(dtype), total > 0 if keep_gate else None, sums)


def _widened(x: Tensor) -> Tensor:
    """Tensor cores multiply 16-bit numbers exactly, and add in fp32. So does this."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
