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

from mocofast.kernels.batch_norm.general import widened
from mocofast.kernels.batch_norm.reference import EPSILON


class Statistics(NamedTuple):
    moments: Tensor  # [G, 2, N]: mean and unbiased variance
    affine: Tensor  # [G, 2, N]: BatchNorm as a scale and a shift of a W'
    r: Tensor  # [G, N]
    mu: Tensor  # [G, K]
    ws: Tensor  # [G, N, K]


class Gradients(NamedTuple):
    """`da = (a @ times_a) * scale + shift + g @ times_g`, with scale and shift from `affine`."""

    weight: Tensor  # [N, K]
    gamma: Tensor  # [N]
    beta: Tensor  # [N]
    times_g: Tensor  # [G, N, K], in the activations' dtype
    times_a: Tensor  # [G, K, K], likewise
    affine: Tensor  # [G, 2, K]


class Term(NamedTuple):
    """`(rows @ matrix) * scale + shift`."""

    rows: Tensor  # [G, R, inner]
    matrix: Tensor  # [G, inner, columns], or without G if all groups share it
    affine: Tensor | None = None  # [G, 2, columns]: scale and shift


class Sums(NamedTuple):
    """Over each of S splits of a group's rows. Their consumer adds them up."""

    products: Tensor  # [G, S, lefts, rights]: left' right
    columns: Tensor  # [G, S, lefts]: colsum(left)


class Output(NamedTuple):
    """A block's output y, in each form that is read later."""

    y: Tensor | None  # [G, R, N]. It may be absent if only `skip` and `following` are needed.
    skip: Tensor  # y, or what a strided shortcut reads of it
    gate: Tensor | None  # Where y is positive.
    following: Tensor | None  # y times the next convolution's weight
    following_sums: Tensor | None  # The `known_sums` of `batch_norm_relu`.


# The height and width of an image, if the next shortcut reads every second pixel of it.
Halved = tuple[int, int] | None


def outer_products(left: Tensor, right: Tensor | None = None) -> Sums:
    """With no `right`, it is `left` again."""
    left = widened(left)
    products = left.mT @ (left if right is None else widened(right))
    return Sums(products[:, None], left.sum(1, keepdim=True))


def statistics(of_a: Sums, rows: int, weight: Tensor, gamma: Tensor, beta: Tensor) -> Statistics:
    """The forward pass's small part, from a'a and colsum(a)."""
    aa, a_sum = (each.sum(1) for each in of_a)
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


def block_output(
    terms: Sequence[Term],
    identity: Tensor | None,
    next_weight: Tensor | None,
    halved: Halved,
    training: bool,
) -> Output:
    """y = relu(terms + identity), and `following` = y next_weight'.

    Only Triton sums `following`, since torch's BatchNorm could not use that.
    """
    total = _total(terms, identity).relu()
    y = total.to(terms[0].rows.dtype)
    skip = y if halved is None else _every_second_pixel(y, halved).flatten(1, 3)
    following = None if next_weight is None else multiply([Term(y, next_weight.T)])
    return Output(y, skip, total > 0 if training else None, following, None)


def output_gradient(
    of_following: Term | None, skip_grad: Tensor, gate: Tensor, halved: Halved
) -> tuple[Tensor, Tensor]:
    """g: both gradients of y, back through the ReLU. Also colsum(g) before g is rounded."""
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
    """The backward pass's small part, from g'a and colsum(g).

    The formulas need the sums of g as it was rounded. beta's own gradient is the sum of
    `beta_parts` `[parts, N]`, which were taken before that.
    """
    ga, dbeta = (each.sum(1) for each in of_g)
    w, r, mu, s = weight.to(ga.dtype), forward.r, forward.mu, forward.affine[:, 0]
    m = ga - dbeta[:, :, None] * mu[:, None, :]
    dgamma = r * (m * w).sum(2)
    e = s * r * dgamma / rows
    dw = s[:, :, None] * m - rows * e[:, :, None] * forward.ws

    times_g = (s[:, :, None] * w).to(weight.dtype)
    wew = w.T @ (e[:, :, None] * w)
    # Its entries are far too small for fp16, so each column is stored relative to its largest.
    largest = wew.abs().amax(1).clamp_min(torch.finfo(wew.dtype).tiny)
    times_a = (wew / largest[:, None, :]).to(weight.dtype)
    # From the matrices as they were rounded, so that a large mean of `a` or `g` cancels exactly.
    shift = largest * _row_times(mu, times_a) - _row_times(dbeta / rows, times_g)
    of_parameters = dw.sum(0).to(weight.dtype), dgamma.sum(0), beta_parts.sum(0)
    return Gradients(*of_parameters, times_g, times_a, torch.stack([-largest, shift], dim=1))


def multiply(terms: Sequence[Term]) -> Tensor:
    """The sum of the `terms`, in the activations' dtype."""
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
