"""MoCo v3 as its paper states it, in plain float64 torch, with torchvision's and timm's networks.

It takes from the engine only its initial weights. Also a script for `torchrun`.
"""

import math
from copy import deepcopy

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from mocofast import Config
from mocofast.data.loader import Views
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.models import vit
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep

BATCH, SIZE, HIDDEN, DIM, STEPS_PER_EPOCH, EPOCHS = 8, 32, 48, 16, 2, 3
# The peak rate, weight decay and temperature.
RECIPES = {"v3": (0.6 * BATCH / 256, 1e-2, 1.0), "v3-vit-s": (1.5e-4 * BATCH / 256, 0.1, 0.2)}
VIT_DEPTH = 2  # Both sides leave ten equal blocks out.


def head(widths, ends_in_norm):
    layers = []
    for number in range(1, len(widths)):
        layers += [nn.Linear(widths[number - 1], widths[number], bias=False)]
        if number < len(widths) - 1:
            layers += [nn.BatchNorm1d(widths[number]), nn.ReLU()]
        elif ends_in_norm:
            layers += [nn.BatchNorm1d(widths[number], affine=False)]
    return nn.Sequential(*layers)


class Transcription:
    def __init__(self, preset, initial):
        self.is_vit = preset == "v3-vit-s"
        self.peak, self.decay, self.temperature = RECIPES[preset]
        if self.is_vit:
            sizes = {"img_size": SIZE, "embed_dim": 384, "num_heads": 12, "depth": VIT_DEPTH}
            backbone = timm.models.VisionTransformer(num_classes=0, **sizes)
            backbone.patch_embed.requires_grad_(False)
            backbone.pos_embed.requires_grad_(False)
        else:
            backbone = torchvision.models.get_model("resnet18")
            features, backbone.fc = backbone.fc.in_features, nn.Identity()
        widths = [384, HIDDEN, HIDDEN, DIM] if self.is_vit else [features, HIDDEN, DIM]
        parts = {"backbone": backbone, "head": head(widths, True)}
        parts["predictor"] = head([DIM, HIDDEN, DIM], self.is_vit)
        self.query = nn.ModuleDict(parts).double()
        weights = {n.removeprefix("query."): t for n, t in initial.items() if n[:6] == "query."}
        missing, unexpected = self.query.load_state_dict(weights, strict=False)
        assert not unexpected and all("num_batches" in name for name in missing)
        self.key = deepcopy(self.query)
        del self.key["predictor"]
        self.adamw = torch.optim.AdamW(self.query.parameters(), weight_decay=self.decay)
        self.velocities = {p: torch.zeros_like(p) for p in self.query.parameters()}

    def encode(self, model, x):
        for part in model.values():
            x = part(x)
        return F.normalize(x)

    def contrast(self, q, k):
        return (
            2 * self.temperature * F.cross_entropy(q @ k.T / self.temperature, torch.arange(BATCH))
        )

    @torch.no_grad()
    def move_key(self, number):
        m = 1 - (1 - 0.99) * (1 + math.cos(math.pi * number / STEPS_PER_EPOCH / EPOCHS)) / 2
        for name, key in self.key.named_parameters():
            key.copy_(m * key + (1 - m) * self.query.get_parameter(name))

    @torch.no_grad()
    def lars(self, lr):
        for p, velocity in self.velocities.items():
            d = p.grad
            if p.ndim > 1:
                d = d + self.decay * p
                d = d * (0.001 * p.norm() / d.norm() if p.norm() > 0 and d.norm() > 0 else 1)
            p -= lr * velocity.mul_(0.9).add_(d)

    def step(self, pixels, number):
        epoch = number / STEPS_PER_EPOCH  # The first is the warm-up.
        lr = self.peak * (epoch if epoch < 1 else (1 + math.cos(math.pi * (epoch - 1) / 2)) / 2)
        self.move_key(number)
        mean, std = torch.tensor(
            [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64
        )
        x1, x2 = ((pixels.double() / 255 - mean) / std).permute(1, 0, 4, 2, 3).contiguous()
        q1, q2 = self.encode(self.query, x1), self.encode(self.query, x2)
        with torch.no_grad():
            k1, k2 = self.encode(self.key, x1), self.encode(self.key, x2)
        loss = self.contrast(q1, k2) + self.contrast(q2, k1)
        self.query.zero_grad()
        loss.backward()
        self.adamw.param_groups[0]["lr"] = lr
        self.adamw.step() if self.is_vit else self.lars(lr)
        return loss.item()


def compare(ranks, preset, steps=5):
    """Returns the largest norm of a parameter's error."""
    sizes = {"train.batch_size": BATCH, "data.image_size": SIZE, "moco.dim": DIM}
    sizes |= {"model.head_width": HIDDEN, "train.epochs": EPOCHS, "optim.warmup_epochs": 1}
    if preset == "v3":
        sizes |= {"model.arch": "resnet18", "optim.weight_decay": 1e-2}
    config = Config.preset(preset).override(sizes)
    name, arguments = original = vit.TIMM_FORMS["vit_small"]
    vit.TIMM_FORMS["vit_small"] = name, arguments | {"depth": VIT_DEPTH}
    try:
        step = TrainStep(config, Runtime(ranks, torch.float64), 100)
    finally:
        vit.TIMM_FORMS["vit_small"] = original
    initial = step.snapshot()
    plain, make_batch = Transcription(preset, initial), BatchMaker(config, ranks, STEPS_PER_EPOCH)
    rng, mine = np.random.default_rng(0), ranks.share(BATCH)
    for number in range(steps):
        pixels = torch.from_numpy(rng.integers(0, 256, (BATCH, 2, SIZE, SIZE, 3), dtype=np.uint8))
        step.meters.reset()
        step(make_batch(Views({"whole": pixels[mine]}, np.arange(BATCH)[mine], []), number))
        loss = plain.step(pixels, number)
        assert abs(step.meters.read().loss - loss) < 1e-9, (number, step.meters.read().loss, loss)

    plain.move_key(steps)  # The engine has done so already.
    ours, worst = step.snapshot(), 0.0
    for role in ("query", "key"):
        for name, wanted in getattr(plain, role).named_parameters():
            error = (ours[f"{role}.{name}"] - wanted).norm().item()
            moved = (initial[f"{role}.{name}"] - wanted).norm().item()
            assert error <= 1e-6 * moved + 1e-11, (role, name, error, moved)
            worst = max(worst, error)
    return worst


if __name__ == "__main__":
    with join_ranks() as ranks:
        errors = {preset: compare(ranks, preset) for preset in RECIPES}
        print(f"rank {ranks.rank} agrees: {errors}", flush=True)
