"""Faults planted in single stages. As a script, one rank of a `tune` with those in its argument."""

import json
import sys
import time

import pytest
import torch

from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.training.tuning.tuner import tune
from tests.support import shallow_resnet50, tiny

SMALL = {"model.arch": "resnet50", "model.head": "linear", "train.batch_size": 8}
SMALL |= {"moco.bn_group_size": 4, "data.image_size": 40}
HOUR = 3600


def handicap(monkeypatch, faults):
    """A slow stage puts the clock forward by an hour, so no load on the machine can outweigh it."""
    norm, fold, clock, lost = GroupedNorm.__call__, GroupedNorm.fold, time.perf_counter, []

    def suffer(kind, width, output):
        fault = faults.get(f"{kind} {(width // 256).bit_length()}")
        if fault == "crash":
            raise RuntimeError("ptxas failed")
        if fault == "slow":
            lost.append(HOUR)
        if fault == "wrong" and output.requires_grad:
            output.register_hook(lambda grad: 1.5 * grad)
        if fault == "zeroed" and output.requires_grad:
            output.register_hook(torch.zeros_like)

    def unfolded(self, x, module, shortcut=None, *args, **options):
        results = norm(self, x, module, shortcut, *args, **options)
        if shortcut is not None:
            suffer("unfolded", x.shape[1], results[1])
        return results

    def folded(self, *args):
        results = fold(self, *args)
        suffer("folded", results[1].shape[1], results[1])
        return results

    monkeypatch.setattr(GroupedNorm, "__call__", unfolded)
    monkeypatch.setattr(GroupedNorm, "fold", folded)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as monkeypatch:
        shallow_resnet50(monkeypatch)
        handicap(monkeypatch, json.loads(sys.argv[1]))
        print(json.dumps(tune(tiny(changes=SMALL | {"train.batch_size": 16}), wide=False)))
