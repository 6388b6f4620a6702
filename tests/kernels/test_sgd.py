import pytest
import torch

from mocofast.engine.optim.optimizer import make_update
from mocofast.kernels.sgd import SgdBuffers, SgdRule

RULE = SgdRule(momentum=0.9, weight_decay=0.01, key_momentum=0.8)


def buffers(device, count=5001):
    weights, grad, key = (torch.randn(count, device=device) for _ in range(3))
    return SgdBuffers(weights, grad, torch.zeros_like(grad), weights.half(), key, key.half())


def scalars(device, finite=True):
    return [torch.tensor(value, device=device) for value in (0.1, 4.0, finite)]


@pytest.mark.parametrize("impl", ["fused", "torch"])
def test_follows_torchs_plain_sgd_in_float64(in_triton, device, impl):
    ours = buffers(device)
    weights, key = ours.weights.double(), ours.key_weights.double()
    plain = torch.optim.SGD([weights], 0.1, momentum=0.9, weight_decay=0.01)
    update = make_update(impl, ours, RULE, in_triton)
    for _ in range(3):
        weights.grad = ours.grad.normal_().double() / 4
        plain.step()
        key = 0.8 * key + 0.2 * weights
        update(*scalars(device))
    velocity = plain.state[weights]["momentum_buffer"]
    for actual, wanted in (
        (ours.weights, weights),
        (ours.velocity, velocity),
        (ours.key_weights, key),
    ):
        torch.testing.assert_close(actual.double(), wanted, atol=1e-5, rtol=0)
    assert torch.equal(ours.weights_copy, ours.weights.half())
    assert torch.equal(ours.key_copy, ours.key_weights.half())


@pytest.mark.parametrize("impl", ["fused", "torch"])
def test_changes_nothing_unless_finite(in_triton, device, impl):
    ours = buffers(device)
    ours.grad[7] = torch.nan
    state = [tensor for tensor in ours if tensor is not ours.grad]
    before = [tensor.clone() for tensor in state]
    make_update(impl, ours, RULE, in_triton)(*scalars(device, finite=False))
    assert all(map(torch.equal, state, before))


def test_works_without_copies_or_a_key_encoder(in_triton, device):
    ours = buffers(device)._replace(weights_copy=None, key_weights=None, key_copy=None)
    wanted = ours.weights - 0.1 * (ours.grad / 4 + 0.01 * ours.weights)
    make_update("fused", ours, RULE, in_triton)(*scalars(device))
    torch.testing.assert_close(ours.weights, wanted)
