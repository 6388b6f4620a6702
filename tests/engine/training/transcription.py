"""The three mechanisms as the paper states them, in plain float64 torch and torchvision.

It takes from the engine only its initial state and its random choices.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
import torchvision
from torch import nn


def their_name(name):
    return name.removeprefix("backbone.").replace("head.", "fc.")


class Transcription:
    def __init__(self, config, initial):
        self.config, self.moco = config, config.moco
        query = torchvision.models.get_model(config.model.arch)
        query.conv1 = nn.Conv2d(config.data.channels, query.conv1.out_channels, 7, 2, 3, bias=False)
        width = query.fc.in_features
        query.fc = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.moco.dim)
        )
        weights = {their_name(n[6:]): t for n, t in initial.items() if n.startswith("query.")}
        self.query = query.double()
        assert not self.query.load_state_dict(weights, strict=False).unexpected_keys
        self.key = deepcopy(self.query)
        optim = config.optim
        self.sgd = torch.optim.SGD(
            query.parameters(), optim.lr, 0.9, weight_decay=optim.weight_decay
        )
        self.queue, self.bank = (
            initial.get(name, torch.empty(0)).clone() for name in ("queue", "bank")
        )
        self.pointer, self.queue_groups = 0, [None] * len(self.queue)

    def encode(self, model, pixels):
        """One ordinary pass, and so one ordinary BatchNorm call, for each group."""
        mean, std = (
            torch.tensor(v, dtype=torch.float64)
            for v in (self.config.augment.mean, self.config.augment.std)
        )
        images = ((pixels.double() / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
        return F.normalize(
            torch.cat([model(group) for group in images.split(self.moco.bn_group_size)])
        )

    def encode_shuffled(self, model, pixels, permutation):
        return self.encode(model, pixels[permutation])[permutation.argsort()]

    def step(self, views, ids, permutation, bank_rows, groups):
        """`groups` has a name for each image's, or None."""
        mechanism = self.moco.mechanism
        models = [self.query, self.key] if mechanism == "moco" else [self.query]
        norms = [m for model in models for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
        before = [(norm.running_mean.clone(), norm.running_var.clone()) for norm in norms]
        for norm in norms:  # From here on they hold the plain average over this step's groups.
            norm.reset_running_stats()
            norm.momentum = None

        loss, queries, keys = 0, [], []
        for first, second in [(0, 1), (1, 0)] if self.moco.symmetric else [(0, 1)]:
            q = self.encode(self.query, views[:, first])
            if mechanism == "end_to_end":
                k = self.encode_shuffled(self.query, views[:, second], permutation)
                logits, target = q @ k.T, torch.arange(len(q))
            else:
                if mechanism == "moco":
                    with torch.no_grad():
                        k = self.encode_shuffled(self.key, views[:, second], permutation)
                    negatives = self.queue
                else:
                    k, negatives = self.bank[ids], self.bank[bank_rows]
                logits = torch.column_stack([(q * k).sum(1), q @ negatives.T])
                target = torch.zeros(len(q), dtype=torch.int64)
            of_columns = groups if mechanism == "end_to_end" else [None, *self.queue_groups]
            for row, (own, scores) in enumerate(
                zip(target, logits / self.moco.temperature, strict=True)
            ):
                others = [
                    n for n, g in enumerate(of_columns) if g and g == groups[row] and n != own
                ]
                kept = [n for n in range(len(scores)) if n not in others]
                loss = loss + (scores[kept].logsumexp(0) - scores[own]) / len(q)
            queries.append(q.detach())
            keys.append(k)
        self.sgd.zero_grad()
        loss.backward()
        self.sgd.step()

        with torch.no_grad():
            for norm, (mean, variance) in zip(norms, before, strict=True):
                norm.running_mean.copy_(0.9 * mean + 0.1 * norm.running_mean)
                norm.running_var.copy_(0.9 * variance + 0.1 * norm.running_var)
            if mechanism == "moco":
                for key, group in zip(torch.cat(keys), groups * len(keys), strict=True):
                    self.queue[self.pointer], self.queue_groups[self.pointer] = key, group
                    self.pointer = (self.pointer + 1) % len(self.queue)
                m = self.moco.momentum
                for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                    key.copy_(m * key + (1 - m) * query)
            elif mechanism == "memory_bank":
                self.bank[ids] = F.normalize((self.bank[ids] + sum(queries) / len(queries)) / 2)
        return loss.item()

    def tensor(self, name):
        role, _, rest = name.partition(".")
        if role in ("query", "key"):
            return getattr(self, role).state_dict()[their_name(rest)]
        return {"queue": self.queue, "bank": self.bank}.get(name)
