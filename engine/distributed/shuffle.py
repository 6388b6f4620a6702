"""Shuffle-BN: permuting the key images across the ranks, and putting their keys back in order.

Every rank computes the same permutation from the seed, and each key image moves at most once.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mocofast.data.randomness import Ints, Purpose, hash64
from mocofast.data.transfer import upload
from mocofast.engine.distributed.ranks import Ranks

_STEPS_AT_ONCE = 8


def key_permutation(batch_size: int, seed: int, step: int) -> Ints:
    """Return the shuffle-BN permutation of the global batch for this step.

    Slot `i` of the shuffled global batch takes the sample at position `permutation[i]`.
    """
    block, within = divmod(step, _STEPS_AT_ONCE)
    permutation: Ints = _key_permutations(batch_size, seed, block)[within].copy()
    return permutation


@lru_cache(maxsize=1)
def _key_permutations(batch_size: int, seed: int, block: int) -> Ints:
    """Return the shuffle-BN permutations of one block of consecutive steps, a row for each step.

    Several steps are computed at once, since NumPy's time goes mostly into each call's overhead.
    """
    steps = block * _STEPS_AT_ONCE + np.arange(_STEPS_AT_ONCE)[:, None]
    return hash64(Purpose.SHUFFLE, seed, steps, np.arange(batch_size)).argsort(kind="stable")


def shuffle(images: Tensor, permutation: Ints, ranks: Ranks) -> Tensor:
    """Exchange images between the ranks, and return this rank's rows of the permuted global batch.

    `images` are this rank's rows of the global batch before the permutation.
    """

    def take(rows: Tensor, chosen: Ints) -> Tensor:
        return rows[upload(chosen, rows.device)]

    if not ranks.connected:
        return take(images, permutation)
    # For slot j of rank r: the rank that has its image now, and the image's row there.
    owners, rows = np.divmod(permutation.reshape(ranks.size, -1), len(images))
    sent_to = owners == ranks.rank  # [ranks, n]: the slots that this rank fills
    sources = owners[ranks.rank]  # [n]: the ranks that fill this rank's slots
    outgoing = take(images, rows[sent_to]).contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(
        incoming,
        outgoing,
        output_split_sizes=np.bincount(sources, minlength=ranks.size).tolist(),
        input_split_sizes=sent_to.sum(1).tolist(),
    )
    # Images arrive sorted by the rank that sent them.
    slots_by_arrival = sources.argsort(kind="stable")
    return take(incoming, slots_by_arrival.argsort())


def gather_in_order(vectors: Tensor, order: Tensor | slice, ranks: Ranks) -> Tensor:
    """All-gather each rank's `[views, n, C]` into the global `[views, N, C]`.

    The N rows of the result are then indexed by `order`, which can undo the shuffle.
    """
    gathered: Tensor = _GatherRows.apply(vectors.transpose(0, 1), ranks)
    return gathered[order].transpose(0, 1)


class _GatherRows(torch.autograd.Function):
    """A differentiable all-gather: each rank gets its own rows' gradient, summed over all ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.gather(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        if ctx.ranks.connected:
            dist.all_reduce(grad)
        return grad[ctx.ranks.share(len(grad))], None
