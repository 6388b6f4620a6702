"""`fast`, `fast-cpu` and `fast-moco` in plain float64 torch, with torchvision's network.

They take from the engine only its initial weights and its shuffle. Also a script for `torchrun`.
"""

import math
from copy import deepcopy
from itertools import combinations
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from mocofast import Config
from mocofast.data.loader import Views
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.distributed.shuffle import key_permutation
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training import phases
from tests.engine.training.v3_transcription import head
from tests.plain_muon import PlainMuon

BATCH, SIZE, HIDDEN, DIM, STEPS_PER_EPOCH, EPOCHS = 8, 48, 48, 16, 3, 2
STEPS = STEPS_PER_EPOCH * EPOCHS
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64)


class Transcription:
    def __init__(self, initial):
        backbone = torchvision.models.get_model("resnet18")
        features, backbone.fc = backbone.fc.in_features, nn.Identity()
        self.query = nn.ModuleDict({"backbone": backbone, **self.heads(features)}).double()
        weights = {n.removeprefix("query."): t for n, t in initial.items() if n[:6] == "query."}
        missing, unexpected = self.query.load_state_dict(weights, strict=False)
        assert not unexpected and all("num_batches" in name for name in missing)
        self.key = deepcopy(self.query)
        del self.key["predictor"]

    def step(self, pixels, number):
        x1, x2 = ((pixels.double() / 255 - MEAN) / STD).permute(1, 0, 4, 2, 3).contiguous()
        loss = self.loss(x1, x2, number)
        self.query.zero_grad()
        loss.backward()
        self.update(number)
        with torch.no_grad():
            for name, key in self.key.named_parameters():
                key.copy_(self.m * key + (1 - self.m) * self.query.get_parameter(name))
        return loss.item()


class Fast(Transcription):
    # 25%, 45% and 30% of the compute, at costs of 1/4, 9/16 and 1, are 2.9, 2.3 and 0.9 steps.
    sizes, lr, m, temperature, group = (24, 24, 36, 36, 36, 48), 0.02, 0.99, 0.1, 4
    changes = (("moco.bn_group_size", 4), ("optim.warmup_epochs", 1 / 3))

    def __init__(self, initial):
        super().__init__(initial)
        self.muon = PlainMuon(list(self.query.parameters()), 0, weight_decay=0.1, vector_scale=5)

    def heads(self, features):
        return {
            "head": head([features, HIDDEN, DIM], True),
            "predictor": head([DIM, HIDDEN, DIM], False),
        }

    def encode(self, model, x):
        network = nn.Sequential(*model.values())
        return F.normalize(torch.cat([network(group) for group in x.split(self.group)]))

    def loss(self, x1, x2, number):
        order, loss = torch.from_numpy(key_permutation(BATCH, 0, number)), 0
        for x_q, x_k in (x1, x2), (x2, x1):
            k = self.encode(self.key, x_k[order]).detach()[order.argsort()]
            logits = self.encode(self.query, x_q) @ k.T / self.temperature
            loss += 2 * self.temperature * F.cross_entropy(logits, torch.arange(BATCH))
        return loss

    def update(self, number):
        costs = [size**2 for size in self.sizes]
        spent = sum(costs[1:number]) / sum(costs[1:])  # The first step is the warm-up.
        self.muon.lr = self.lr * (1 + math.cos(math.pi * spent)) / 2 if number else 0
        self.muon.step()


class FastCpu(Fast):
    lr, m = 0.04, 0.9
    changes = (*Fast.changes, ("model.stem", "imagenet"), ("optim.base_batch_size", BATCH))

    def heads(self, features):
        standardise = nn.BatchNorm1d(features, affine=False)
        return {"head": nn.Sequential(standardise), "predictor": nn.Sequential()}


class FastMoco(Transcription):
    sizes, m, changes = (SIZE,) * STEPS, 0.99, ()

    def __init__(self, initial):
        super().__init__(initial)
        named = list(self.query.named_parameters())
        groups = [[p for n, p in named if ("predictor" in n) == last] for last in (False, True)]
        self.sgd = torch.optim.SGD([{"params": g} for g in groups], 0.1, 0.9, weight_decay=1e-4)
        self.norms = []

    def heads(self, features):
        def layer(inputs, outputs):
            return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()

        projector = *layer(features, HIDDEN), *layer(HIDDEN, HIDDEN), *layer(HIDDEN, DIM)[:2]
        predictor = *layer(DIM, HIDDEN // 4), nn.Linear(HIDDEN // 4, DIM)
        return {"head": nn.Sequential(*projector), "predictor": nn.Sequential(*predictor)}

    def loss(self, x1, x2, number):
        losses = []
        for x_q, x_k in (x1, x2), (x2, x1):
            k = F.normalize(self.key.head(self.key.backbone(x_k))).detach()
            patches = [patch for half in x_q.chunk(2, dim=3) for patch in half.chunk(2, dim=2)]
            features = self.query.backbone(torch.cat(patches)).chunk(4)
            combined = torch.cat([(a + b) / 2 for a, b in combinations(features, 2)])
            for q in F.normalize(self.query.predictor(self.query.head(combined))).chunk(6):
                losses.append(F.cross_entropy(q @ k.T, torch.arange(BATCH)))
        return sum(losses) / 12

    def update(self, number):
        # The authors count steps from 1. The first epoch goes from 0.025 to 0.1.
        rates = 0.025, 0.0625, 0.1, 0.075, 0.025, 0.0
        self.sgd.param_groups[0]["lr"] = rates[number]
        norm = torch.cat([p.grad.flatten() for p in self.query.parameters()]).norm().item()
        self.norms.append(norm)
        for parameter in self.query.parameters():
            parameter.grad /= max(1, norm)
        self.sgd.step()


RECIPES = {"fast": Fast, "fast-cpu": FastCpu, "fast-moco": FastMoco}


def compare(ranks, preset):
    """Returns the transcription, after the last step."""
    sizes = {"train.batch_size": BATCH, "data.image_size": SIZE, "moco.dim": DIM}
    sizes |= {"model.head_width": HIDDEN, "train.epochs": EPOCHS, "model.arch": "resnet18"}
    config = Config.preset(preset).override(sizes | dict(RECIPES[preset].changes))
    runtime = Runtime(ranks, torch.float64, named_optimizer="fused")
    with patch.object(phases, "tuned_runtime", lambda *_: runtime):
        ours = phases.Phases(config, ranks, BATCH * STEPS_PER_EPOCH)
    initial = ours.step.snapshot()
    plain, rng, mine = RECIPES[preset](initial), np.random.default_rng(0), ranks.share(BATCH)
    for number, size in enumerate(plain.sizes):
        if number not in ours.current.steps:
            ours.change_to(ours.schedule.phase_of(number))
        assert ours.sampler().plan(number).groups[0].size == size
        pixels = torch.from_numpy(rng.integers(0, 256, (BATCH, 2, size, size, 3), dtype=np.uint8))
        ours.step.meters.reset()
        views = Views({"whole": pixels[mine]}, np.arange(BATCH)[mine], [])
        ours.run_step(ours.make_batch(views, number))
        found, wanted = ours.step.meters.read().loss, plain.step(pixels, number)
        assert abs(found - wanted) < 1e-8, (number, found, wanted)

    final = ours.step.snapshot()
    for role in ("query", "key"):
        for name, wanted in getattr(plain, role).named_parameters():
            error = (final[f"{role}.{name}"] - wanted).norm().item()
            moved = (initial[f"{role}.{name}"] - wanted).norm().item()
            assert error <= 1e-6 * moved + 1e-11, (role, name, error, moved)
    return plain


if __name__ == "__main__":
    with join_ranks() as ranks:
        for preset in RECIPES:
            compare(ranks, preset)
        print(f"rank {ranks.rank} agrees", flush=True)
