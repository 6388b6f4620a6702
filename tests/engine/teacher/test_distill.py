"""The steps of distillation, against a float64 transcription in plain modules."""

import copy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mocofast
from mocofast.base.own_code import trusting
from mocofast.bench.audit.step_audit import trace_step
from mocofast.data.loader import Views
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.settings import Request
from mocofast.engine.training.step import TrainStep
from tests.engine.steps import ALONE
from tests.engine.teacher.teachers import PATCHES, SIZE, SMALL, WIDTH, seeded
from tests.plain_muon import PlainMuon
from tests.support import run_ranks

BATCH, IMAGES, STEPS, LR = 16, 80, 4, 0.01
RECIPES = {
    "distill": ("distill", {}),
    "live": ("distill", {"moco.mechanism": "distill_live"}),
    "dense": ("distill-dense", {}),
    "dense, timm": ("distill-dense", {"model.arch": "timm/test_resnet"}),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def trusted_teacher():
    with trusting(PATCHES):
        yield


def config_of(recipe, changes=None):
    preset, keys = RECIPES[recipe]
    constant = {"optim.lr": LR, "optim.warmup_epochs": 0, "optim.schedule": "cosine"}
    keys = SMALL | constant | {"train.growth": [], "optim.scale_lr": False} | keys | (changes or {})
    return Request(mocofast.Config.preset(preset).override(keys), ALONE).draft


def batches():
    """Yield each step's pixels and cached targets. The first image has no target."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        pixels = torch.randint(256, (BATCH, 1, 4, 4, 3), generator=generator, dtype=torch.uint8)
        pixels = pixels.repeat_interleave(8, 2).repeat_interleave(8, 3)
        pixels += torch.randint(8, pixels.shape, generator=generator, dtype=torch.uint8)
        targets = 2 + torch.randn(BATCH, WIDTH, generator=generator)
        yield pixels, targets.index_fill(0, torch.tensor(0), 0)


def our_steps(config, ranks=ALONE, encoder=None):
    step = TrainStep(config, Runtime(ranks, torch.float64), IMAGES, encoder)
    start, mine, losses = step.snapshot(), ranks.share(BATCH), []
    for number, (pixels, targets) in enumerate(batches()):
        views = Views({"whole": pixels[mine]}, np.arange(BATCH)[mine], [])
        step.meters.reset()
        step(BatchMaker(config, ranks, 100)(views, number)._replace(targets=targets[mine]))
        losses.append(step.meters.read().loss)
    step.meters.reset()
    return start, losses, step.tensors()


def stages_of(backbone, images):
    """Return the pooled features, and the outputs of the last three stages, caught by hooks."""
    outputs = []
    stages = [stage for n in range(1, 5) if len(stage := getattr(backbone, f"layer{n}"))]
    hooks = [stage.register_forward_hook(lambda _, __, y: outputs.append(y)) for stage in stages]
    features = backbone(images)
    for hook in hooks:
        hook.remove()
    return features, outputs[-3:]


@each_recipe
def test_each_step_agrees_with_a_float64_transcription(recipe):
    config = config_of(recipe, {"moco.bn_group_size": BATCH})
    student, teacher = Encoder(config).double(), seeded().double().requires_grad_(False)
    start, our_losses, ours = our_steps(config, encoder=copy.deepcopy(student))
    optimizer = PlainMuon(student.parameters(), LR, config.optim.weight_decay, vector_scale=5)
    mean, std = torch.tensor(config.normalisation, dtype=torch.float64)[..., None, None]
    queue, seen, seen_patches = start.get("queue", torch.ones(IMAGES // 2, WIDTH).double()), [], []
    assert len(queue) == IMAGES // 2

    def mean_of(rows):
        return torch.cat(rows).mean(0) if rows else 0

    for (pixels, targets), our_loss in zip(batches(), our_losses, strict=True):
        view, targets, usable = (
            pixels[:, 0].permute(0, 3, 1, 2).double(),
            targets.double(),
            slice(1, None),
        )
        if recipe != "distill":
            enlarged = F.interpolate(view, SIZE, mode="bicubic", antialias=True).clamp(0, 255)
            targets, (patches,) = teacher.forward_maps((enlarged / 255 - mean) / std)
            usable = slice(None)
        features, maps = stages_of(student.backbone, (view / 255 - mean) / std)
        s, t = (
            F.normalize(student.head(features))[usable],
            F.normalize(targets[usable] - mean_of(seen)),
        )
        p, q = (t @ queue.T / 0.07).softmax(1), (s @ queue.T / 0.07).softmax(1)
        cosine = 1 - (s * t).sum() / BATCH
        loss = cosine + 0.1 * (p * (p / q).log()).sum() / BATCH
        if recipe.startswith("dense"):
            joined = torch.cat([F.interpolate(each, 6, mode="bilinear") for each in maps], dim=1)
            predicted = student.patch_head(joined.permute(0, 2, 3, 1)).flatten(0, 2)
            patches = patches.permute(0, 2, 3, 1).flatten(0, 2)
            loss = 1 - F.cosine_similarity(predicted, patches - mean_of(seen_patches)).mean()
            loss += 0.02 * cosine
            seen_patches.append(patches)
        student.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(targets[usable])
        queue = torch.cat([queue[BATCH:], torch.zeros(BATCH - len(t), WIDTH), t])
        assert our_loss == pytest.approx(loss.item(), abs=1e-7)
    for name, wanted in student.named_parameters():
        torch.testing.assert_close(ours[f"query.{name}"], wanted, atol=1e-7, rtol=1e-7)


@each_recipe
def test_micro_batches_give_the_whole_batchs_step(recipe):
    whole, parts = (our_steps(config_of(recipe, {"train.micro_batch_size": n})) for n in (16, 8))
    torch.testing.assert_close(parts[1:], whole[1:], atol=1e-9, rtol=1e-9)


def test_two_ranks_train_as_one():
    output, _ = run_ranks(2, "-m", __name__, *RECIPES)
    assert output.count("agrees") == 2 * len(RECIPES)


@pytest.mark.parametrize("recipe", ["distill", "live", "dense"])
def test_the_step_never_waits_for_the_host(recipe):
    shuffle, step = trace_step(config_of(recipe, {"train.precision": "bf16"}), world_size=2)
    assert not shuffle.host_waits and not step.host_waits and not shuffle.collectives


if __name__ == "__main__":
    with join_ranks() as ranks, trusting(PATCHES):
        for recipe in sys.argv[1:]:
            shared, alone = (our_steps(config_of(recipe), each)[1:] for each in (ranks, ALONE))
            torch.testing.assert_close(shared, alone, atol=1e-9, rtol=1e-9)
            print(f"{recipe} agrees", flush=True)
