import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mocofast import UsageError
from mocofast.engine.runtime.passes import work_in_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.method_step import Update
from mocofast.engine.training.step import TrainStep
from tests.engine.steps import ALONE, build
from tests.engine.training.against_transcription import compare
from tests.support import V3, shallow_resnet50, tiny


@pytest.mark.parametrize(
    ("changes", "steps", "parts"),
    [
        ({}, 5, {"query", "key", "queue"}),
        ({"moco.symmetric": True}, 2, {"query", "key", "queue"}),
        ({"model.arch": "resnet50"}, 1, {"query", "key", "queue"}),
        ({"moco.mechanism": "end_to_end"}, 5, {"query"}),
        ({"moco.mechanism": "memory_bank"}, 5, {"query", "bank"}),
    ],
    ids=["moco", "symmetric", "resnet50", "end_to_end", "memory_bank"],
)
@pytest.mark.usefixtures("all_blocks")
def test_matches_the_transcription(monkeypatch, changes, steps, parts):
    shallow_resnet50(monkeypatch)
    assert compare(ALONE, changes, steps) == parts


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"moco.symmetric": True},
        V3,
        *({"moco.mechanism": m} for m in ("end_to_end", "memory_bank")),
    ],
    ids=["moco", "symmetric", "v3", "end_to_end", "memory_bank"],
)
def test_a_method_states_the_work_that_torch_counts(changes):
    step, make_batch, views = build(changes | {"model.stem": "cifar"})
    batch = make_batch(views, 0)
    with FlopCounterMode(display=False) as whole:
        step(batch)
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        step.encoders["query"](batch.queries[:16], batch.dropout_seeds[0, :16])
    counted = whole.get_total_flops() / forward.get_total_flops()
    assert work_in_passes(step.networks.config) == pytest.approx(counted, rel=0.02)


def test_the_memory_bank_moves_no_images_between_the_ranks(monkeypatch):
    moved = []
    monkeypatch.setattr(
        "mocofast.engine.training.batch.shuffle", lambda x, *_: moved.append(x) or x
    )
    for mechanism, shuffles in ("memory_bank", 0), ("moco", 1):
        _, make_batch, views = build({"moco.mechanism": mechanism})
        make_batch(views, 0)
        assert len(moved) == shuffles


@pytest.mark.parametrize("shuffle_bn", [True, False])
def test_which_samples_share_a_keys_statistics(shuffle_bn):
    """Change sample 0, and see whose outputs move."""
    step, make_batch, views = build({"moco.shuffle_bn": shuffle_bn, "train.batch_size": 32})

    def outputs():
        whole = Update(step.networks, make_batch(views, 0))
        return whole.own_queries[0].detach(), whole.all_keys()[0]

    before = outputs()
    views.pixels[0] = 0
    queries, keys = (
        set((a != b).any(1).nonzero().flatten().tolist())
        for a, b in zip(before, outputs(), strict=True)
    )
    assert queries == set(range(8))
    assert len(keys) == 8 and 0 in keys
    assert (keys != queries) == shuffle_bn


def test_the_queue_wraps_when_the_batch_does_not_divide_it():
    step, make_batch, views = build({"train.batch_size": 96, "moco.queue_size": 4096})
    queue, before = step.method.queue.keys, step.method.queue.keys.clone()
    step.method.queue.oldest.fill_(42 * 96)
    step(make_batch(views, 0))
    assert (queue != before).any(1).nonzero().flatten().tolist() == [*range(32), *range(4032, 4096)]
    assert step.method.queue.oldest == 32


def test_a_bank_that_will_not_fit_is_refused_with_its_size():
    with pytest.raises(UsageError, match=r"512\.0 GB"):
        TrainStep(tiny(changes={"moco.mechanism": "memory_bank"}), Runtime(ALONE), 10**9)


def test_the_banks_negatives_are_uniform_and_change_with_the_step():
    step, _, _ = build({"moco.mechanism": "memory_bank", "moco.queue_size": 10_000})
    first, second = (step.method.sample_rows(torch.tensor(n)) for n in (7, 8))
    assert ((first.bincount() - 100) ** 2 / 100).sum() < 148  # 99 degrees of freedom, p = 0.001
    assert (first == second).float().mean() < 0.02
