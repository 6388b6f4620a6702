"""Methods as a user would write them, with public names only."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import mocofast


class MultiCrop(mocofast.Method):
    """Small crops, a queue, a stored centre, a frozen network and three losses."""

    views = {"large": mocofast.Crops(2), "small": mocofast.Crops(3, size=0.625, area=(0.05, 0.3))}  # noqa: RUF012
    keys_from, negatives = "momentum encoder", "queue"

    def heads(self, width):
        layers = nn.Linear(width, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(32, self.config.moco.dim))

    def setup(self, images):
        self.queue = mocofast.Queue(self.config.moco.queue_size, self.config.moco.dim)
        self.centre = torch.zeros(self.config.moco.dim)
        self.teacher = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))

    def losses(self, step):
        keys = step.keys()
        return {
            "large": step.info_nce(step.queries(), keys - self.centre, self.queue),
            "small": step.info_nce(step.queries("small"), keys[0], self.queue),
            "colour": F.mse_loss(
                step.features("small")[..., :4], step.frozen(self.teacher, "small")
            ),
        }

    def update(self, step):
        step.enqueue(self.queue, step.all_keys())
        step.write(self.centre, self.centre.lerp(step.all_keys().mean((0, 1)), 0.1))


class Decorrelated(mocofast.Method):
    """No keys, vectors of any length, prototypes, and losses on the whole batch's statistics."""

    unit_length, needs_whole_batch = False, True

    def heads(self, width):
        head = nn.Linear(width, 16)
        head.prototypes = nn.Parameter(torch.randn(16, 5))
        return head

    def setup(self, images):
        self.recent = mocofast.Queue(64, 16)

    def losses(self, step):
        first, second = both = step.gather(step.projections())
        covariance = (first - first.mean(0)).T @ (second - second.mean(0)) / len(first)
        prototypes = step.parameter("head.prototypes")
        balanced = step.own_rows((both @ prototypes).softmax(1)).detach()
        step.log("length", step.projections().norm(dim=-1).mean())
        return {
            "twins": (covariance - torch.eye(16, device=first.device)).square().mean(),
            "swapped": -(
                balanced.flip(0) * (step.projections() @ prototypes).log_softmax(-1)
            ).mean(),
        }

    def update(self, step):
        step.enqueue(self.recent, step.all_projections())


class RuleBreaker(mocofast.Method):
    """`fault` picks the line that runs. A test finds each line by its comment."""

    fault = ""

    def setup(self, images):
        self.count, self.total = 0, torch.zeros(())

    def losses(self, step):
        q = step.queries()
        loss = (q[0] * q[1]).sum(1).mean()
        match self.fault:
            case "item":
                loss = loss / loss.item()  # item
            case "branch":
                loss = loss if loss > 0 else -loss  # branch
            case "mask":
                loss = q[q > 0].mean()  # mask
            case "upload":
                loss = loss * torch.tensor([2.0], device=q.device)[0]  # upload
            case "torch draw":
                loss = loss + (q * torch.randn_like(q)).mean()  # torch draw
            case "python draw":
                loss = loss * random.random()  # python draw
            case "numpy draw":
                loss = loss * np.random.rand()  # numpy draw
            case "counter":
                self.count += 1  # counter
            case "in place":
                self.total.add_(loss.detach())  # in place
            case "no keys":
                loss = loss + step.keys().mean()  # no keys
            case "shapes":
                loss = (q @ q).mean()  # shapes
        return {"agreement": loss}
