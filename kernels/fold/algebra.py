"""The algebra that folds BatchNorm into the 1 x 1 convolution before it, in plain torch.

This is the reference implementation: the Triton kernels in this package compute the same.

A 1 x 1 convolution is linear, so the statistics of its output follow from those of its input.
In a bottleneck that input is four times narrower, and the wide tensor between the convolution and
its BatchNorm never has to exist, forward or backward.

For one BatchNorm group, `a` is the input `[R, K]` with a row for each pixel, `W` the weight
`[N, K]`, and `g` the gradient `[R, N]` of BatchNorm's output. A vector of length N scales the rows
of a matrix `[N, K]`, and ' transposes. In the code, every tensor but the weights has the BN groups
G as its first dimension.

    mu = colsum(a) / R          S = a'a / R - mu mu'          the input's mean and covariance
    mean = W mu                 var = rowsum((W S) * W)       the output's mean and variance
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

from mocofast.kernels.batch_norm.general import widened
from mocofast.kernels.batch_norm.reference import EPSILON


class Statistics(NamedTuple):
    moments: Tensor  # [G, 2, N]: mean and unbiased variance
    affine: Tensor  # [G, 2, N]: the scale and shift that BatchNorm applies to a W'
    r: Tensor  # [G, N]: 1 / sqrt(variance + eps)
    mu: Tensor  # [G, K]: the input's mean
    ws: Tensor  # [G, N, K]


class Gradients(NamedTuple):
    """A folded convolution and BatchNorm's parameter gradients, and the input gradient's factors.

    For the input `a` and the output's gradient `g`, the input's gradient is
    `da = (a @ times_a) * scale + shift + g @ times_g`, with scale and shift from `affine`.
    """

    weight: Tensor  # [N, K]
    gamma: Tensor  # [N]
    beta: Tensor  # [N]
    times_g: Tensor  # [G, N, K], in the activations' dtype
    times_a: Tensor  # [G, K, K], in the activations' dtype
    affine: Tensor  # [G, 2, K]


class Term(NamedTuple):
    """The operands of one matrix product `(rows @ matrix) * scale + shift`, for each BN group.

    `rows` is an activation with one row per pixel. `affine` holds the optional scale and shift.
    """

    rows: Tensor  # [G, R, inner]
    matrix: Tensor  # [G, inner, columns], or without G if all BN groups share it
    affine: Tensor | None = None  # [G, 2, columns]: scale and shift


class Sums(NamedTuple):
    """Partial sums of `left.T @ right` and of `left`'s columns, as `outer_products` returns them.

    There is one of each for each of the S parts (splits) of a BN group's rows. The code that uses
    them adds up the splits.
    """

    products: Tensor  # [G, S, lefts, rights]: left' right
    columns: Tensor  # [G, S, lefts]: colsum(left)


class Output(NamedTuple):
    """A bottleneck block's output y, in each of the forms that later computations read."""

    y: Tensor | None  # [G, R, N]. It may be absent if only `skip` and `following` are needed.
    skip: Tensor  # y itself, or only the pixels that the next strided shortcut reads.
    gate: Tensor | None  # The ReLU's mask, which marks where y is positive.
    following: Tensor | None  # y times the next convolution's weight
    # Partial sums of `following` and its squares, which `batch_norm_relu` takes as `known_sums`.
    following_sums: Tensor | None


# The images' height and width if the next shortcut reads only every second pixel, or else None.
Halved = tuple[int, int] | None


def outer_products(left: Tensor, right: Tensor | None = None) -> Sums:
    """Return `left.T @ right` and the column sums of `left`, for each BN group, in at least fp32.

    The inputs are `[groups, rows, channels]`. `right` defaults to `left`.
    """
    left = widened(left)
    products = left.mT @ (left if right is None else widened(right))
    return Sums(products[:, None], left.sum(1, keepdim=True))


def statistics(of_a: Sums, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor) -> Statistics:
    """Return BatchNorm's statistics for a 1 x 1 convolution's output, without computing the output.

    They follow from `weight` and from `of_a`, which holds `a.T @ a` and the column sums of the
    convolution's input `a`, over the `rows` pixels of each BN group.
    """
    aa, a_sum = (each.sum(1) for each in of_a)
    w = weight.to(aa.dtype)
    mu = a_sum / rows
    covariance = aa / rows - mu[:, :, None] * mu[:, None, :]
    ws = w @ covariance
    mean = mu @ w.T
    # The clamp is needed because rounding can make a constant channel's variance negative.
    variance = (ws * w).sum(2).clamp_min(0)
    r = (variance + EPSILON).rsqrt()
    s = gamma * r
    moments = torch.stack([mean, variance * rows / (rows - 1)], dim=1)
    return Statistics(moments, torch.stack([s, beta - mean * s], dim=1), r, mu, ws)


def block_output(
    terms: Sequence[Term],
    identity: Tensor | None,
    next_weight: Tensor | None,
    halved: Halved,
    training: bool,
) -> Output:
    """Compute a block's output y = relu(sum of `terms` + identity), and the next convolution of y.

    That convolution's output is `following = y @ next_weight.T`. This torch version leaves
    `following_sums` as None, since torch's BatchNorm could not use them.
    """
    total = _total(terms, identity).relu()
    y = total.to(terms[0].rows.dtype)
    skip = y if halved is None else _every_second_pixel(y, halved).flatten(1, 3)
    following = None if next_weight is None else multiply([Term(y, next_weight.T)])
    return Output(y, skip, total > 0 if training else None, following, None)


def output_gradient(
    of_following: Term | None, skip_grad: Tensor, gate: Tensor, halved: Halved
) -> tuple[Tensor, Tensor]:
    """Return the gradient g before a block's final ReLU, and its column sums for each BN group.

    g adds the output's two gradients, the product `of_following` from the next convolution and
    `skip_grad` from the next shortcut, and is then masked by the ReLU's `gate`. The sums are taken
    before g is rounded to the activations' dtype.
    """
    if halved is not None:
        whole = skip_grad.new_zeros(gate.shape)
        reached = _every_second_pixel(whole, halved)
        reached.copy_(skip_grad.view(reached.shape))
        skip_grad = whole
    g = torch.where(gate, _total([of_following] if of_following else [], skip_grad), 0)
    return g.to(skip_grad.dtype), g.sum(1)


def gradients(
    of_g: Sums, beta_parts: Tensor, rows: int, weight: Tensor, forward: Statistics
) -> Gradients:
    """Return the gradients of a 1 x 1 convolution's weight and of its BatchNorm's gamma and beta.

    The result also has the small matrices from which the input's gradient is computed. `of_g` holds
    `g.T @ a` and the column sums of g, for the input `a` and the output's gradient g. The formulas
    need those sums of g after rounding. beta's own gradient is instead the sum of `beta_parts`
    `[parts, N]`, which were taken before g was rounded.
    """
    ga, dbeta = (each.sum(1) for each in of_g)
    w, r, mu, s = weight.to(ga.dtype), forward.r, forward.mu, forward.affine[:, 0]
    m = ga - dbeta[:, :, None] * mu[:, None, :]
    dgamma = r * (m * w).sum(2)
    e = s * r * dgamma / rows
    dw = s[:, :, None] * m - rows * e[:, :, None] * forward.ws

    times_g = (s[:, :, None] * w).to(weight.dtype)
    wew = w.T @ (e[:, :, None] * w)
    # The entries of `wew` are far too small for fp16, so each column is stored relative to its
    # largest entry.
    largest = wew.abs().amax(1).clamp_min(torch.finfo(wew.dtype).tiny)
    times_a = (wew / largest[:, None, :]).to(weight.dtype)
    # The shift is computed from the rounded matrices, so that a large mean of `a` or `g` cancels
    # exactly.
    shift = largest * _row_times(mu, times_a) - _row_times(dbeta / rows, times_g)
    of_parameters = dw.sum(0).to(weight.dtype), dgamma.sum(0), beta_parts.sum(0)
    return Gradients(*of_parameters, times_g, times_a, torch.stack([-largest, shift], dim=1))


def multiply(terms: Sequence[Term]) -> Tensor:
    """Return the sum of the matrix products that `terms` describe, in the activations' dtype."""
    return _total(terms, None).to(terms[0].rows.dtype)


def _total(terms: Sequence[Term], addend: Tensor | None) -> Tensor:
    total = None if addend is None else widened(addend)
    for rows, matrix, affine in terms:
        term = widened(rows) @ widened(matrix)
        if affine is not None:
            term = torch.addcmul(affine[:, 1:], term, affine[:, :1], out=term)
        total = term if total is None else term.add_(total)
    assert total is not None
    return total


def _every_second_pixel(rows: Tensor, size: tuple[int, int]) -> Tensor:
    return torch.unflatten(rows, 1, (-1, *size))[:, :, ::2, ::2]


def _row_times(row: Tensor, matrix: Tensor) -> Tensor:
    return (row[:, :, None] * matrix).sum(1)
