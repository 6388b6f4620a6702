import sys
from types import SimpleNamespace

import pytest
import torch
import torchvision

from mocofast import Config, TrainingError, UsageError
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import BatchMaker
from mocofast.engine.models import grouped_norm
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.models.resnet import ResNet
from mocofast.engine.optim.loss_scale import LossScale
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.step import TrainStep
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import batch_norm_relu_reference
from mocofast.kernels.dispatch import INTERPRETED
from tests.engine.training.against_transcription import compare
from tests.support import assert_same_tensors, tiny

ALONE = Ranks(torch.device("cpu"))


def build(changes=None, dtype=torch.float32, optimizer="torch"):
    config = tiny(changes=changes)
    make_batch = BatchMaker(config, ALONE, 100)
    torch.manual_seed(0)
    step = TrainStep(config, Runtime(ALONE, dtype, optimizer=optimizer), 100)
    return step, make_batch, make_batch.noise()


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
def test_matches_the_transcription(changes, steps, parts):
    assert compare(ALONE, changes, steps) == parts


@pytest.mark.parametrize("shuffle_bn", [True, False])
def test_which_samples_share_a_keys_statistics(shuffle_bn):
    """Change sample 0, and see whose outputs move."""
    step, make_batch, views = build({"moco.shuffle_bn": shuffle_bn, "train.batch_size": 32})

    def outputs():
        contrast = step.mechanism.contrast(make_batch(views, 0))
        return contrast.q.detach(), contrast.new_keys

    before = outputs()
    views.pixels[0] = 0
    queries, keys = (
        set((a != b).any(1).nonzero().flatten().tolist())
        for a, b in zip(before, outputs(), strict=True)
    )
    assert queries == set(range(8))
    assert len(keys) == 8 and 0 in keys
    assert (keys != queries) == shuffle_bn


def reference_layer(*args, in_triton):
    return batch_norm_relu_reference(*args)


@pytest.mark.skipif(not INTERPRETED, reason="tests/gpu covers the compiled kernels")
@pytest.mark.parametrize(
    "model", [{"model.arch": "resnet50"}, {"model.stem": "cifar", "data.image_size": 17}], ids=str
)
def test_a_whole_resnet_through_the_kernels_matches_the_plain_one(model, monkeypatch):
    config = tiny(changes={"data.image_size": 49, **model})
    torch.manual_seed(0)
    encoder, size = Encoder(config.model, 16), config.data.image_size
    for name, parameter in encoder.named_parameters():
        if "bn3.weight" in name:  # Damps the chaos of a random ResNet-50, as training would.
            parameter.data.fill_(0.2)
    images = torch.randn(8, 3, size, size).contiguous(memory_format=torch.channels_last)
    grad_out = torch.randn(8, 16)

    def results(layer, dtype):
        monkeypatch.setattr(grouped_norm, "batch_norm_relu", layer)
        norm = GroupedNorm(4, in_triton=True)
        output = encoder.to(dtype)(images.to(dtype), norm)
        grads = torch.autograd.grad(output, encoder.parameters(), grad_out.to(dtype))
        return output, norm.statistics(), *grads

    # An input within rounding of zero can take either side of a ReLU, and one such flip moves
    # all earlier gradients. So the plain network takes the kernels' side there, and only there.
    gates = []

    def recording(*args, **kwargs):
        activation, moments = batch_norm_relu(*args, **kwargs)
        gates.append(activation.main > 0)
        return activation, moments

    def relu_with_the_same_ties(y):
        gate = gates.pop(0)
        return y * (torch.where(y.abs() < 1e-4, gate, y > 0) if gate.shape == y.shape else y > 0)

    actual = results(recording, torch.float32)
    monkeypatch.setattr(torch.Tensor, "relu_", relu_with_the_same_ties)
    wanted = results(reference_layer, torch.float64)
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(actual, wanted, strict=True)]
    assert max(errors[:2]) < 1e-5
    assert max(errors[2:]) < 1e-4


def test_the_queue_wraps_when_the_batch_does_not_divide_it():
    step, make_batch, views = build({"train.batch_size": 96, "moco.queue_size": 4096})
    queue, before = step.mechanism.queue, step.mechanism.queue.clone()
    step.mechanism.oldest.fill_(42 * 96)
    step(make_batch(views, 0))
    assert (queue != before).any(1).nonzero().flatten().tolist() == [*range(32), *range(4032, 4096)]
    assert step.mechanism.oldest == 32


@pytest.mark.parametrize(
    ("mechanism", "fault"),
    [
        ("moco", "query"),
        ("moco", "key"),
        ("moco", "gradient"),
        ("memory_bank", "query"),
        ("end_to_end", "query"),
    ],
)
def test_a_non_finite_step_changes_nothing(mechanism, fault):
    step, make_batch, views = build({"moco.mechanism": mechanism})
    step(make_batch(views, 0))
    before = step.snapshot()
    if fault == "gradient":
        hook = step.mechanism.query_encoder.parameters[5].register_hook(lambda g: g + torch.inf)
    else:
        layer = step.mechanism.encoders[fault]._encoder.backbone.layer2[0].conv1
        hook = layer.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    step(make_batch(views, 1))
    before["meters"][4] += 1
    assert_same_tensors(step.snapshot(), before)
    assert step.loss_scale.bad_streak == 1

    hook.remove()
    step(make_batch(views, 2))
    assert step.loss_scale.bad_streak == 0 and step.meters.read().good_steps == 2


def test_fp16_overflows_count_only_at_the_lowest_scale():
    scale, good, bad = LossScale(True, ALONE.device), torch.tensor(True), torch.tensor(False)
    for _ in range(16):
        scale.update(bad)
    assert (scale.value, scale.bad_streak) == (1, 0)
    scale.update(bad)
    assert (scale.value, scale.bad_streak) == (1, 1)
    for _ in range(1999):
        scale.update(good)
    assert (scale.value, scale.bad_streak) == (1, 0)
    scale.update(good)
    assert scale.value == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_keeps_fp32_weights_and_follows_fp32(dtype):
    def train(dtype):
        step, make_batch, views = build({"moco.momentum": 0.999, "data.image_size": 17}, dtype)
        step.tensors()["loss_scale"].fill_(16)
        before = step.snapshot()
        step(make_batch(views, 0))
        return step, {name: tensor - before[name] for name, tensor in step.snapshot().items()}

    (step, moved), (_, wanted) = train(dtype), train(torch.float32)
    torch.testing.assert_close(moved["meters"][0], wanted["meters"][0], rtol=0.05, atol=0)
    lengths = (state["query.head.2.bias"].norm() for state in (moved, wanted))
    torch.testing.assert_close(*lengths, rtol=0.2, atol=0)
    assert moved["key.head.2.weight"].dtype == torch.float32 and moved["key.head.2.weight"].any()
    for encoder in step.mechanism.encoders.values():
        assert torch.equal(encoder.copy, encoder.weights.to(dtype))


def test_the_apex_adapter_on_a_stand_in_with_apexs_signature(monkeypatch):
    class FusedSGD(torch.optim.SGD):
        def __init__(self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
            super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)

    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedSGD=FusedSGD))
    states = []
    for optimizer in ("apex", "torch"):
        step, make_batch, views = build(dtype=torch.float64, optimizer=optimizer)
        for number in range(2):
            step(make_batch(views, number))
        states.append(step.snapshot())
    torch.testing.assert_close(*states)


def test_a_bank_that_will_not_fit_is_refused_with_its_size():
    with pytest.raises(UsageError, match=r"512\.0 GB"):
        TrainStep(tiny(changes={"moco.mechanism": "memory_bank"}), Runtime(ALONE), 10**9)


def test_the_banks_negatives_are_uniform_and_change_with_the_step():
    step, _, _ = build({"moco.mechanism": "memory_bank", "moco.queue_size": 10_000})
    first, second = (step.mechanism.sample_rows(torch.tensor(n)) for n in (7, 8))
    assert ((first.bincount() - 100) ** 2 / 100).sum() < 148  # 99 degrees of freedom, p = 0.001
    assert (first == second).float().mean() < 0.02


@pytest.mark.parametrize("arch", ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])
def test_backbones_have_torchvisions_names_and_shapes(arch):
    with torch.device("meta"):
        ours, theirs = ResNet(arch).state_dict(), torchvision.models.get_model(arch).state_dict()
    wanted = {name: t.shape for name, t in theirs.items() if not name.startswith("fc.")}
    assert {name: t.shape for name, t in ours.items()} == wanted


@pytest.mark.parametrize(
    ("arch", "features", "millions"), [("resnet50x2", 4096, 94), ("resnet50x4", 8192, 375)]
)
def test_wide_backbones_have_the_papers_sizes(arch, features, millions):
    with torch.device("meta"):
        backbone = ResNet(arch)
        assert backbone(torch.empty(2, 3, 64, 64)).shape == (2, features)
    assert round(sum(p.numel() for p in backbone.parameters()) / 1e6) == millions


def test_schedules():
    def rates(config, *epochs):
        return [learning_rate(config, round(10 * epoch), 10) for epoch in epochs]

    v1, v2 = Config.preset("v1"), Config.preset("v2")
    assert rates(v1, 0, 119.9, 120, 160) == pytest.approx([0.03, 0.03, 0.003, 0.0003])
    assert rates(v2, 0, 0.9, 100) == pytest.approx([0.03, 0.03, 0.015])
    scaled = v1.override({"train.batch_size": 128, "optim": {"scale_lr": True, "warmup_epochs": 2}})
    assert rates(scaled, 0.9, 5) == pytest.approx([0.0075, 0.015])


@pytest.mark.parametrize("name", ["head.0.weight", "backbone.conv1.weight", "backbone.bn1.bias"])
def test_a_parameter_without_a_gradient_is_an_error(name):
    step, make_batch, views = build()
    step(make_batch(views, 0))
    step.mechanism.query_encoder._encoder.get_parameter(name).requires_grad_(False)
    with pytest.raises(TrainingError, match=f"1 of .* no gradient, such as {name}"):
        step(make_batch(views, 1))


def test_restoring_is_strict_unless_asked():
    step, _, _ = build()
    whole = step.snapshot()
    partial = {"queue": torch.zeros_like(whole["queue"])}
    for saved, cause in [
        (partial, "missing: .* such as query.head"),
        (whole | partial | {"extra": whole["queue"]}, "unknown: 1, such as extra"),
        (whole | {"queue": whole["queue"][:1]}, "another shape: 1, such as queue"),
    ]:
        with pytest.raises(UsageError, match=cause):
            step.restore(saved)
    assert_same_tensors(step.snapshot(), whole)
    step.restore(partial, allow_missing=True)
    assert_same_tensors(step.snapshot(), whole | partial)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpus_batch_norm_gives_the_same_bits_as_the_reference(dtype, monkeypatch):
    config = tiny(changes={"model.arch": "resnet50"})
    encoder = Encoder(config.model, 16).to(memory_format=torch.channels_last)
    images = torch.randn(6, 3, 32, 32).contiguous(memory_format=torch.channels_last)

    def results(layer):
        monkeypatch.setattr(grouped_norm, "batch_norm_relu", layer)
        norm = GroupedNorm(2, in_triton=False)
        with Runtime(ALONE, dtype).autocast():
            output = encoder(images, norm)
        return (
            output,
            norm.statistics(),
            *torch.autograd.grad(output.square().sum(), encoder.parameters()),
        )

    assert all(map(torch.equal, results(batch_norm_relu), results(reference_layer)))
