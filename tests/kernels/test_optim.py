import math

import pytest
import torch

from mocofast.engine.optim.updates import MOMENTS, make_update
from mocofast.kernels.optim.buffers import Buffers, Rule, Scalars

SHAPES = [torch.Size(shape) for shape in ((70, 71), (33,), (2, 3, 3, 3), (5, 5))]
each_optimizer = pytest.mark.parametrize("name", MOMENTS)
each_impl = pytest.mark.parametrize("impl", ["fused", "torch"])


def tensors_of(flat):
    spans = flat.split([math.ceil(shape.numel() / 64) * 64 for shape in SHAPES])
    return [span[: shape.numel()].view(shape) for span, shape in zip(spans, SHAPES, strict=True)]


def fill_(flat):
    """The padding stays zero."""
    for tensor in tensors_of(flat):
        tensor.normal_()
    return flat


class Ours:
    def __init__(self, name, impl, in_triton, device, bare=False):
        weights, grad, key = (fill_(torch.zeros(5184, device=device)) for _ in range(3))
        tensors_of(weights)[-1].zero_()  # LARS has a rule for a norm of zero.
        others = [None] * 3 if bare else [weights.half(), key, key.half()]
        self.buffers = Buffers(weights, grad, *others)
        self.moments = [torch.zeros_like(grad) for _ in MOMENTS[name]]
        self.steps = torch.tensor(0, device=device)
        state = {"buffers": self.buffers, "moments": self.moments, "steps": self.steps}
        self._update = make_update(
            name, impl, in_triton, **state, shapes=SHAPES, rule=Rule(0.9, 0.3)
        )

    def step(self, finite=True):
        values = 0.1, 0.2, 4.0, finite
        self._update(Scalars(*(torch.tensor(value, device=self.steps.device) for value in values)))
        self.steps += finite


def plain_step(name, weights):
    if name != "lars":
        kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name]
        return kind(
            weights, 0.1, weight_decay=0.3, **{"momentum": 0.9} if name == "sgd" else {}
        ).step
    sgd = torch.optim.SGD(weights, 0.1, momentum=0.9)

    def lars():
        for p in weights:
            if p.ndim > 1:
                p.grad += 0.3 * p
                p.grad *= 0.001 * p.norm() / p.grad.norm() if p.any() else 1
        sgd.step()

    return lars


@each_optimizer
@each_impl
@pytest.mark.parametrize("bare", [False, True], ids=["whole", "no key or copies"])
def test_follows_plain_torch_in_float64(in_triton, device, name, impl, bare):
    ours = Ours(name, impl, in_triton, device, bare)
    buffers, start = ours.buffers, ours.buffers.weights.double()
    flat, key = start.clone(), None if bare else buffers.key_weights.double()
    weights = tensors_of(flat)
    step = plain_step(name, weights)
    for _ in range(3):
        for p, grad in zip(weights, tensors_of(fill_(buffers.grad)), strict=True):
            p.grad = grad.double() / 4
        step()
        ours.step()
        key = None if bare else 0.8 * key + 0.2 * flat
    for actual, wanted, first in zip(*map(tensors_of, (buffers.weights, flat, start)), strict=True):
        assert (actual - wanted).norm() < 1e-3 * (wanted - first).norm()
    torch.testing.assert_close(buffers.weights.double(), flat, atol=1e-5, rtol=0)
    if not bare:
        torch.testing.assert_close(buffers.key_weights.double(), key, atol=1e-5, rtol=0)
        assert torch.equal(buffers.weights_copy, buffers.weights.half())
        assert torch.equal(buffers.key_copy, buffers.key_weights.half())


@each_optimizer
@each_impl
@pytest.mark.filterwarnings("ignore:invalid value")
def test_changes_nothing_unless_finite(in_triton, device, name, impl):
    ours = Ours(name, impl, in_triton, device)
    ours.buffers.grad[7] = torch.nan
    state = [tensor for tensor in (*ours.buffers, *ours.moments) if tensor is not ours.buffers.grad]
    before = [tensor.clone() for tensor in state]
    ours.step(finite=False)
    assert all(map(torch.equal, state, before))
