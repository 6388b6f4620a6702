import math

import pytest
import torch

from mocofast.engine.config import OptimConfig
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.optim.updates import MOMENTS, make_update
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.optim import matrix_batches
from mocofast.kernels.optim.buffers import Buffers, Scalars
from mocofast.kernels.optim.newton_schulz import orthogonalised
from tests.plain_muon import PlainMuon

SHAPES = [
    torch.Size(shape)
    for shape in ((70, 71), (33,), (2, 3, 3, 3), (1, 4, 9), (12, 5), (12, 5), (5, 5))
]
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
    def __init__(self, name, impl, in_triton, device, bare=False, dtype=torch.float32):
        weights, grad, key = (fill_(torch.zeros(5376, device=device)) for _ in range(3))
        tensors_of(weights)[-1].zero_()  # LARS has a rule for a norm of zero.
        others = [None] * 3 if bare else [weights.half(), key, key.half()]
        self.buffers = Buffers(weights, grad, *others)
        self.moments = [torch.zeros_like(grad) for _ in MOMENTS[name]]
        self.steps = torch.tensor(0, device=device)
        state = {"buffers": self.buffers, "moments": self.moments, "steps": self.steps}
        config = OptimConfig(name=name, weight_decay=0.3, vector_lr_scale=3)
        runtime = Runtime(Ranks(device), dtype, frozenset([name] * in_triton), named_optimizer=impl)
        self._update = make_update(config, runtime, **state, shapes=SHAPES)

    def step(self, finite=True):
        values = 0.1, 0.2, 4.0, finite
        self._update(Scalars(*(torch.tensor(value, device=self.steps.device) for value in values)))
        self.steps += finite


def plain_step(name, weights):
    if name == "muon":
        return PlainMuon(weights, 0.1, weight_decay=0.3, vector_scale=3).step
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


def test_muon_in_bf16_follows_torchs_own(in_triton, device):
    ours = Ours("muon", "fused", in_triton, device, dtype=torch.bfloat16)
    tensors = tensors_of(ours.buffers.weights)
    matrices = {n: tensors[n].flatten(1).clone() for n in (0, 2, 4, 5)}
    start = {n: matrix.clone() for n, matrix in matrices.items()}
    theirs = torch.optim.Muon(matrices.values(), 0.1, weight_decay=0.3, momentum=0.9, ns_steps=4)
    for _ in range(3):
        for n, grad in enumerate(tensors_of(fill_(ours.buffers.grad))):
            if n in matrices:
                matrices[n].grad = grad.flatten(1) / 4
        theirs.step()
        ours.step()
    for n, wanted in matrices.items():
        moved = wanted - 0.97**3 * start[n]  # The decay alone would hide the direction.
        assert (tensors[n].flatten(1) - wanted).norm() < 0.05 * moved.norm()


@pytest.mark.parametrize("shape", [(3, 16, 90), (3, 90, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    scales = torch.tensor([1e-4, 1, 1e4]).view(3, 1, 1)
    matrices = scales * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ orthogonalised(matrices, torch.float32) @ vt.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() < values.max() < 1.25
    assert (core - values.diag_embed()).abs().max() < 1e-3


def exact_directions(matrix):
    weight = torch.zeros_like(matrix, dtype=torch.float64)
    weight.grad = matrix.double()
    PlainMuon([weight], lr=1, weight_decay=0, vector_scale=0).step()
    return -weight


@pytest.mark.parametrize("shape", [(300, 700), (700, 300), (260, 260)])
@pytest.mark.parametrize("rank", [3, 260])
def test_large_matrices_on_a_cpu_follow_float64_even_at_a_low_rank(shape, rank):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(side, rank, generator=generator) for side in shape)
    matrix = left @ right.T
    found = orthogonalised(matrix[None], torch.float32)[0] * max(1, shape[0] / shape[1]) ** 0.5
    wanted = exact_directions(matrix)
    assert (found - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize(("flops_a_batch", "count"), [(0, 2), (2e10, 1)])
def test_padding_and_transposing_into_batches_changes_no_matrix(
    monkeypatch, device, flops_a_batch, count
):
    monkeypatch.setattr(matrix_batches, "FLOPS_A_BATCH", flops_a_batch + 1)
    starts = {(70, 147): [0, 10304], (147, 70): [20608], (9, 4): [30912], (5, 64): [30976]}
    flat = torch.randn(31360, generator=torch.Generator().manual_seed(0))
    wanted = flat.double()
    for shape, places in starts.items():
        for start in places:
            matrix = wanted[start : start + math.prod(shape)].view(shape)
            matrix.copy_(exact_directions(matrix))
    batches, flat = matrix_batches.MatrixBatches.of(starts, device), flat.to(device)
    matrix_batches.orthogonalise_in_batches_(flat, batches, torch.float32)
    assert len(batches.shapes) == count
    torch.testing.assert_close(flat.cpu().double(), wanted, atol=1e-5, rtol=0)
