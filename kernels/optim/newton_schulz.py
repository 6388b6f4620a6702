"""Muon's orthogonalisation: four Newton-Schulz iterations take a matrix U S V^T to about U V^T.

    X <- P X,    where P = a I + b G + c G^2 and G = X X^T

An iteration maps each singular value s to a s + b s^3 + c s^5, which drives it to about 1.
"""

import torch
from torch import Tensor

_ITERATIONS, _A, _B, _C = 4, 3.4445, -4.7750, 2.0315
LEAST_NORM = 1e-7
# The rows in one block of `_symmetric_product`. Thinner blocks would skip more arithmetic, but they
# multiply slowly.
_BLOCK_ROWS = 128


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each matrix U S V^T of a `[count, rows, columns]` batch orthogonalised to about U V^T.

    The matrix products are computed in `dtype`.
    """
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is smaller.
        return orthogonalised(matrices.mT, dtype).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(LEAST_NORM)
    if matrices.is_cpu and dtype.itemsize >= 4:
        return _through_the_gram_matrix(matrices.to(dtype), norms.to(dtype))
    return iterate_((matrices / norms).to(dtype))


def iterate_(matrices: Tensor) -> Tensor:
    """Orthogonalise a batch of matrices in place with Newton-Schulz iterations, and return it.

    Each matrix must have a Frobenius norm of 1, and no more rows than columns.
    """
    x = matrices
    for remaining in reversed(range(_ITERATIONS)):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, polynomial, x, beta=_A, out=None if remaining else matrices)
    return x


def _through_the_gram_matrix(matrices: Tensor, norms: Tensor) -> Tensor:
    """Return `matrices / norms` orthogonalised, by Newton-Schulz iterations on the Gram matrix.

    This gives the result of `iterate_` with far less arithmetic, which is what limits a CPU. An
    iteration is X <- P X, where P is a polynomial of G = X X^T. The next Gram matrix is P G P, so
    the wide matrix X is multiplied only once, by the product of all the P. These matrices are all
    symmetric and commute, so their products are symmetric too.

    Do not use this form in 16 bits: G holds the squares of the singular values, and rounding would
    make the small ones negative.
    """
    gram = _symmetric_product(matrices, matrices.mT).div_(norms.square())
    total = None
    for remaining in reversed(range(_ITERATIONS)):
        polynomial = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
        polynomial.diagonal(dim1=1, dim2=2).add_(_A)
        total = polynomial / norms if total is None else _symmetric_product(polynomial, total)
        if remaining:
            gram = _symmetric_product(_symmetric_product(polynomial, gram), polynomial)
    assert total is not None
    # A transposed input gets a transposed result, which saves the caller a transposing copy.
    return total @ matrices if matrices.is_contiguous() else (matrices.mT @ total).mT


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the batched product `left @ right`, which the caller knows to be symmetric.

    For large matrices, only the blocks on and below the diagonal are computed, and then mirrored.
    """
    count, size, _ = left.shape
    if size < 2 * _BLOCK_ROWS:
        return left @ right
    result = left.new_empty((count, size, size))
    for start in range(0, size, _BLOCK_ROWS):
        rows, end = slice(start, start + _BLOCK_ROWS), start + _BLOCK_ROWS
        block = left[:, rows] @ right[:, :, :end]
        result[:, rows, :end] = block
        result[:, :start, rows] = block[:, :, :start].mT
    return result
