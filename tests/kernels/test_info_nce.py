import pytest
import torch
import torch.nn.functional as F

from mocofast.kernels import info_nce, queue_info_nce
from mocofast.kernels.info_nce import info_nce_with_top1

SHAPES = [
    (1, 1, 1),
    (3, 5, 2),
    (32, 512, 128),
    (33, 257, 100),
    (130, 70, 17),
    (7, 90, 512),
    (9, 70, 300),
]
SHAPES += torch.randint(1, 200, (3, 3), generator=torch.Generator().manual_seed(0)).tolist()


def inputs(n, negatives, dim, device, dtype=torch.float32):
    q = torch.randn(n, dim)
    vectors = q, q + 3 * torch.randn(n, dim), torch.randn(negatives, dim)
    q, k, queue = (F.normalize(v).to(device, dtype) for v in vectors)
    return q.requires_grad_(), k, queue


def in_float64(q, k, queue, temperature):
    q = q.detach().double().requires_grad_()
    positive, negatives = (q * k.double()).sum(1), q @ queue.double().T
    logits = torch.column_stack([positive, negatives]) / temperature
    loss = (logits.logsumexp(1) - logits[:, 0]).mean()
    return loss, (positive >= negatives.amax(1)).double().mean(), *torch.autograd.grad(loss, q)


def check(q, k, queue, temperature, tolerance):
    loss, top1 = info_nce_with_top1(
        q, k, queue, temperature, info_nce.triton_by_default("info_nce", q)
    )
    actual = loss, top1, *torch.autograd.grad(loss, q)
    for ours, wanted in zip(actual, in_float64(q, k, queue, temperature), strict=True):
        assert (ours - wanted).abs().max() <= tolerance * max(1, wanted.abs().max())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fp32_matches_float64(in_triton, device, shape):
    check(*inputs(*shape, device), 0.2, 1e-5)


def test_is_stable_at_the_lowest_temperature(in_triton, device):
    q, k, queue = inputs(20, 300, 16, device)
    queue[:5], queue[5:10] = q.detach()[:5], -q.detach()[5:10]
    check(q, k, queue, 0.01, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 8e-3), (torch.float16, 1e-3)])
def test_half_precision(in_triton, device, dtype, tolerance):
    q, k, queue = inputs(40, 700, 128, device, dtype)
    loss = queue_info_nce(q, k, queue, 0.07)
    wanted_loss, _, wanted_grad = in_float64(q, k, queue, 0.07)
    assert loss.item() == pytest.approx(wanted_loss.item(), rel=1e-4)
    assert (torch.autograd.grad(loss, q)[0] - wanted_grad).norm() <= tolerance * wanted_grad.norm()


def test_the_papers_size(device):
    check(*inputs(256, 65536, 128, device), 0.2, 1e-5)


def test_takes_the_authors_transposed_queue(in_triton, device):
    q, k, queue = inputs(9, 100, 32, device)
    check(q, k, queue.T.contiguous().T, 0.2, 1e-5)


def test_queue_may_be_overwritten_and_only_q_gets_a_gradient(in_triton, device):
    q, k, queue = inputs(8, 64, 32, device)
    wanted = 3 * in_float64(q, k, queue, 0.2)[2]
    loss = queue_info_nce(q, k.requires_grad_(), queue, 0.2)
    queue.zero_()
    (3 * loss).backward()
    torch.testing.assert_close(q.grad.double(), wanted, atol=1e-5, rtol=0)
    assert k.grad is None


def test_keeps_nothing_of_the_queues_size(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        queue_info_nce(*inputs(8, 2048, 32, device), 0.2)
    assert max(saved) == 8 * 32


def test_traces_as_one_graph_under_torch_compile(device):
    q, k, queue = inputs(8, 64, 32, device)
    loss = torch.compile(queue_info_nce, backend="aot_eager", fullgraph=True)(q, k, queue, 0.2)
    wanted = in_float64(q, k, queue, 0.2)[2]
    torch.testing.assert_close(torch.autograd.grad(loss, q)[0].double(), wanted, atol=1e-5, rtol=0)


def test_a_nan_key_reaches_the_loss(in_triton, device):
    q, k, queue = inputs(4, 64, 16, device)
    k[2, 3] = torch.nan
    assert queue_info_nce(q, k, queue, 0.2).isnan()


@pytest.mark.parametrize(
    ("dim", "queue_dim", "temperature", "cause"),
    [(8, 9, 0.2, r"queue \[K, C\]"), (513, 513, 0.2, "512"), (8, 8, 0, "positive")],
)
def test_bad_input_is_named(dim, queue_dim, temperature, cause):
    with pytest.raises(ValueError, match=cause):
        queue_info_nce(
            torch.ones(2, dim), torch.ones(2, dim), torch.ones(5, queue_dim), temperature
        )


def test_a_learned_temperature_is_refused(in_triton, device):
    temperature = torch.nn.Parameter(torch.tensor(0.2, device=device))
    with pytest.raises(ValueError, match="cannot be learned"):
        queue_info_nce(*inputs(4, 64, 16, device), temperature)


@pytest.mark.parametrize("shape", [(33, 2500, 100), (130, 70, 17), (9, 70, 300)], ids=str)
def test_a_querys_own_group_is_left_out_even_if_it_fills_the_queue(in_triton, device, shape):
    q, k, queue = inputs(*shape, device)
    of_queries = torch.arange(len(q), device=device).int() % 4 - 1
    mixed = torch.arange(len(queue), device=device).int() % 5 - 1
    for of_queue in (mixed, torch.zeros_like(mixed), torch.cat([0 * mixed[:-3], mixed[:3]])):
        loss, top1 = info_nce_with_top1(q, k, queue, 0.2, in_triton, (of_queries, of_queue))
        alone = []
        for row, group in enumerate(of_queries.tolist()):
            negatives = queue[(of_queue != group) | (group == -1)]
            nothing = torch.zeros(()), torch.ones(()), torch.zeros(1, q.shape[1])
            found = (
                in_float64(q[None, row], k[None, row], negatives, 0.2)
                if len(negatives)
                else nothing
            )
            alone.append([each.cpu().double() for each in found])
        losses, hits, grads = map(torch.stack, zip(*alone, strict=True))
        wanted = losses.mean(), hits.mean(), grads[:, 0] / len(q)
        for ours, theirs in zip((loss, top1, *torch.autograd.grad(loss, q)), wanted, strict=True):
            assert (ours.cpu() - theirs).abs().max() < 1e-5
