"""Groups that span three real processes, against the whole batch in float64."""

import pytest
import torch

from mocofast.engine.distributed.ranks import join_ranks
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch, max_pool
from mocofast.kernels.dispatch import INTERPRETED
from tests.forked import Forked
from tests.kernels.batch_norm.test_batch_norm import branch, by_hand


def check(ranks, pool, in_triton):
    torch.manual_seed(0)
    whole, other = (branch((12, 24, 5, 6), "cpu", mean=30) for _ in range(2))
    whole.x.data += torch.randn(12, 1, 1, 1)  # The ranks' means differ.

    def mine(tensor):
        """Two groups of six, and two samples of each."""
        return tensor.unflatten(0, (2, 6))[:, ranks.share(6)].flatten(0, 1)

    local, local_other = (Branch(mine(each.x), *each[1:]) for each in (whole, other))
    shortcut, leaves = (None, [*whole]) if pool else (local_other, [*whole, *other])
    y, moments = batch_norm_relu(local, 2, shortcut, pool, in_triton=in_triton, peers=ranks)
    wanted, wanted_moments = by_hand(whole, 6)
    wanted = max_pool(wanted.relu()) if pool else (wanted + by_hand(other, 6)[0]).relu()
    grad_out = torch.randn(wanted.shape)
    grads = [3 * ranks.mean(g) for g in torch.autograd.grad(y.main, leaves, mine(grad_out))]
    wanted_grads = torch.autograd.grad(wanted, leaves, grad_out.double())
    pairs = zip(
        [y.main, moments[0], *grads], [mine(wanted), wanted_moments, *wanted_grads], strict=True
    )
    for ours, theirs in pairs:
        assert (ours.double() - theirs).norm() <= 1e-5 * theirs.norm()


def check_every_form():
    with join_ranks() as ranks:
        for pool in (False, True):
            for in_triton in (False, True):
                check(ranks, pool, in_triton)


@pytest.mark.skipif(not INTERPRETED, reason="several ranks cannot share a GPU")
def test_outputs_moments_and_gradients():
    code = "from tests.kernels.batch_norm import test_peers; test_peers.check_every_form()"
    ranks = Forked.ranks([["--version"]] * 3, code)
    assert [rank.status() for rank in ranks] == [0] * 3, ranks[0].output
