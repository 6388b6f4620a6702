"""The budgets of the `v2` step."""

import json

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mocofast import Config
from mocofast.bench.audit.live_memory import LiveMemory
from mocofast.bench.audit.step_audit import audit, low_occupancy_kernels, trace_step
from mocofast.bench.audit.trace import tracing
from mocofast.data.transfer import upload
from mocofast.engine.training.kernel_calls import training_cases
from tests.kernels.compile_variants import SHARED_MEMORY
from tests.support import MOCOFAST, finish, start, tiny

STREAMING = {
    "ema",
    "sgd",
    "moments",
    "normalize",
    "normalize_and_pool",
    "sum_grads",
    "input_grad",
    "unpool",
}
REDUCTIONS = {"moments", "sum_grads", "outer_products"}
MATRIX_PRODUCTS = {
    "info_nce_stream",
    "multiply",
    "multiply_twice",
    "outer_products",
    "statistics",
    "weighted_gram",
}
# A thread's share of the ReLU gate is 16 bits, and `moments` reads one row to shift by.
ONE_NARROW_LOAD = {"sum_grads", "input_grad", "moments"}


@pytest.mark.compiles
def test_v2_keeps_its_budgets_on_three_architectures():
    found = json.loads(finish(start(*MOCOFAST, "bench", "audit", "--json", "--sm", 80, 90, 100))[0])
    assert found["host_syncs"] == 0 and found["spilling_kernels"] == []
    assert found["unchecked_variants"] == []
    assert [each for each in found["low_occupancy_kernels"] if "sm_100" not in each] == []
    assert 70 < found["memory_gb"] <= 78
    assert found["launches"] <= 740
    products = [k for k in found["kernels"] if "multiply" in k["kernel"] and k["arch"] == "sm_90"]
    instructions = sum(k["instructions_per_output"] * k["outputs"] for k in products)
    assert instructions <= 20 * 5.32e9  # The fold's products have that many outputs in a step.
    unfolded = audit(Config().override({"train.fold": "never"}), 1, [])
    assert unfolded["launches"] < 750 and 100 < unfolded["memory_gb"] <= 120
    assert unfolded["tflop"] < found["tflop"] <= 1.1 * unfolded["tflop"]
    assert found["peak_memory_gb"] < 0.75 * unfolded["peak_memory_gb"]

    names = {each["kernel"].removesuffix("_kernel") for each in found["kernels"]}
    assert names >= STREAMING | MATRIX_PRODUCTS | {"color", "grey_sum", "crop"}
    for each in found["kernels"]:
        name = each["kernel"].removesuffix("_kernel")
        assert each["shared_bytes"] <= SHARED_MEMORY[each["arch"]], each
        assert each["blocks_per_sm"] >= 1 and each["instructions_per_output"] > 1, each
        if name in STREAMING | {"info_nce_stream", "outer_products"}:
            assert "128" in each["load_bits"], each
            # Wide loads of the small vectors alone would not do: no activation is read singly.
            assert each["load_bits"].get("16", 0) <= (name in ONE_NARROW_LOAD), each
        if name in MATRIX_PRODUCTS and each["arch"] == "sm_90":
            assert each["matrix"] == ["HGMMA"], each
        if name in REDUCTIONS | MATRIX_PRODUCTS:
            assert each["pipelined"], each
        if name == "color" and each["arch"] == "sm_90":
            assert each["registers"] <= 128


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("preset", "kernels"),
    [("v3", {"lars", "lars_squares", "merge_ranks"}), ("v3-vit-s", {"adamw"})],
)
def test_v3_on_32_ranks_never_waits_or_spills(preset, kernels):
    command = "bench", "audit", "--json", f"--preset={preset}", "--world_size=32"
    found = json.loads(finish(start(*MOCOFAST, *command))[0])
    assert found["host_syncs"] == 0 and found["shuffle_mb_per_rank"] == 0
    assert found["spilling_kernels"] == found["unchecked_variants"] == []
    loads = {each["kernel"].removesuffix("_kernel"): each["load_bits"] for each in found["kernels"]}
    assert kernels <= loads.keys() and all("128" in loads[k] for k in kernels - {"merge_ranks"})


@pytest.mark.compiles
def test_muon_adds_at_most_150_launches_to_fast_and_never_waits_or_spills():
    command = "bench", "audit", "--json", "--preset=fast", "--train.growth=[]"
    found = json.loads(finish(start(*MOCOFAST, *command))[0])
    assert found["host_syncs"] == 0
    assert found["spilling_kernels"] == found["unchecked_variants"] == []
    with_sgd = Config.preset("fast").override({"optim.name": "sgd", "train.growth": []})
    assert 0 < found["launches"] - audit(with_sgd, 1, [])["launches"] <= 150


@pytest.mark.slow
def test_the_counter_finds_the_170_gb_of_an_eager_step():
    eager = Config().override({"train.kernels": "torch", "moco.bn_group_size": 256})
    step = trace_step(eager, 1)[1]
    assert step.moved.total() == pytest.approx(170e9, rel=0.05)
    # torchvision gives 4.09 G multiply-adds for a pass. Backward is two more, and the key one.
    assert step.flops.total() == pytest.approx(256 * 4 * 2 * 4.09e9, rel=0.02)


def test_a_kernels_bytes_are_shared_out_among_its_variants():
    step = trace_step(tiny(), 1)[1]
    normalizing = [str(each) for each in step.variants if each.name == "normalize_kernel"]
    moved = [step.moved_by_variant[each] for each in normalizing]
    assert len(moved) > 1 and min(moved) > 0 and sum(moved) == step.moved["normalize_kernel"]


def test_low_occupancy_is_one_block_an_sm_with_over_a_hundredth_of_the_bytes():
    compiled = [
        {"arch": "sm_90", "variant": name, "blocks_per_sm": blocks, "gb": gb}
        for name, blocks, gb in (("alone", 1, 0.9), ("small", 1, 0.7), ("paired", 2, 9))
    ]
    assert low_occupancy_kernels(compiled, step_gb=80) == ["sm_90: alone"]


def test_live_memory_rises_and_falls_with_the_tensors():
    with FakeTensorMode(), LiveMemory() as memory:
        x = torch.empty(1000)
        y = (x + x).view(10, 100).relu_() + 1
        assert (memory.live, memory.peak) == (8000, 12_000)
        del x, y
    assert memory.live == 0


@pytest.mark.parametrize("ranks", [8, 64])
def test_shuffle_traffic_and_overlapped_buckets(ranks):
    shuffle, step = trace_step(Config().override({"train.batch_size": 32 * ranks}), ranks)
    assert 3e6 < shuffle.received_images <= 5e6
    assert [name for name, _ in shuffle.collectives] == ["alltoall_base"]
    assert shuffle.host_waits == step.host_waits == []
    reduced = [size for name, size in step.collectives if name == "allreduce"]
    assert sum(reduced) == pytest.approx(4 * 28e6, rel=0.01)
    assert reduced[-1] < 0.15 * sum(reduced)  # Only the last one waits for the backward pass.


@pytest.mark.parametrize(
    "changes",
    [
        {"moco.mechanism": "end_to_end"},
        {"moco.mechanism": "memory_bank"},
        {"moco.symmetric": True, "train.precision": "fp16", "optim.impl": "torch"},
    ],
    ids=str,
)
def test_no_other_step_waits_for_the_host(changes):
    _, step = trace_step(tiny(changes=changes), 2)
    assert step.host_waits == [] and step.launches.total() > 100


def test_the_counter_sees_host_waits_and_bytes():
    with FakeTensorMode():
        x = torch.empty(1000)
        with tracing() as trace:
            (x + x).view(10, 100).relu_()
            assert trace.moved == {"add": 12_000, "relu_": 8_000}
            x.cpu(), x[0].item(), bool(x[0] > 0), torch.tensor([1.0, 2.0])
            assert len(trace.host_waits) == 4
            x.to("cpu"), x.to(device=x.device, dtype=torch.half)
            assert len(trace.host_waits) == 6
            x.to(torch.half), upload(np.arange(3), x.device)
    assert len(trace.host_waits) == 6


def test_a_wait_in_the_shuffle_is_counted(monkeypatch):
    monkeypatch.setattr(
        "mocofast.engine.distributed.shuffle.upload", lambda v, d: torch.tensor(v, device=d)
    )
    assert audit(tiny(), 1, [])["host_syncs"] == 1


@pytest.mark.parametrize(
    ("preset", "changes", "ranks"),
    [
        ("v2", {}, 8),
        ("v2", {"train.fold": "always", "data.image_size": 100, "train.precision": "fp32"}, 4),
        ("v3-cpu", {"moco.bn_group_size": 32, "train.micro_batch_size": 64}, 2),
        ("cifar10", {"moco.symmetric": True, "train.precision": "fp16"}, 1),
        ("cifar10-cpu", {"moco.mechanism": "end_to_end", "train.precision": "fp32"}, 2),
        ("cifar10-cpu", {"moco.mechanism": "memory_bank", "data.image_size": 50}, 1),
    ],
    ids=str,
)
def test_the_start_up_check_runs_every_variant_that_training_does(preset, changes, ranks):
    assert audit(Config.preset(preset).override(changes), ranks, [])["unchecked_variants"] == []


def test_a_variant_that_the_check_leaves_out_is_named(monkeypatch):
    def without_the_key_encoder(*args):
        return [case for case in training_cases(*args) if getattr(case, "consumers", 1)]

    monkeypatch.setattr("mocofast.bench.audit.step_audit.training_cases", without_the_key_encoder)
    unchecked = audit(tiny(), 1, [])["unchecked_variants"]
    assert unchecked and all("gate_ptr=None" in v or "winner_ptr=None" in v for v in unchecked)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ranks"), [("fast", 1), ("fast", 8), ("fast-moco", 1)])
def test_the_fast_presets_never_wait_and_check_every_variant_at_each_size(preset, ranks):
    command = "bench", "audit", "--json", f"--preset={preset}", f"--world_size={ranks}", "--sm"
    sizes = json.loads(finish(start(*MOCOFAST, *command))[0])["sizes"]
    assert [each["image_size"] for each in sizes] == Config.preset(preset).view_sizes
    assert all(each["host_syncs"] == 0 and each["unchecked_variants"] == [] for each in sizes)
    needed = [each["loader_images_per_s"] for each in sizes]
    assert needed == sorted(set(needed), reverse=True)
