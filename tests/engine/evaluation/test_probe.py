"""The linear probe and its choice of a rate, against plain torch."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score

import mocofast
from mocofast.engine.evaluation.rate_search import RATES
from mocofast.engine.evaluation.splits import stratified_folds
from tests.support import cli, run_ranks

QUICK = {"workers": 0, "precision": "fp32"}


def embedded(checkpoint, folder, tmp_path):
    cli("embed", checkpoint, "--data", folder, "--workers=0", "--out", tmp_path / "f.npz")
    stored = np.load(tmp_path / "f.npz")
    return torch.from_numpy(stored["features"]), torch.from_numpy(stored["labels"])


def papers_probe(features, labels, lr, epochs, seen=slice(None)):
    """On one batch, which makes its order irrelevant."""
    fc = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    torch.nn.init.normal_(fc.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    torch.nn.init.zeros_(fc.bias)
    optimizer = torch.optim.SGD(fc.parameters(), lr, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [6 * epochs // 10, 8 * epochs // 10])
    for _ in range(epochs):
        optimizer.zero_grad()
        loss = F.cross_entropy(fc(features[seen]), labels[seen], reduction="sum") / len(labels)
        loss.backward()
        optimizer.step()
        schedule.step()
    return fc.requires_grad_(False)


@pytest.fixture
def scaled(untrained, images, tmp_path):
    """Weights whose features have about this length. MoCo's are short, and supervised ones long."""

    def save(length):
        [file] = untrained.glob("checkpoints/*.pt")
        content, features = torch.load(file), embedded(untrained, images, tmp_path)[0]
        for name, tensor in content["tensors"].items():
            if re.match(r"query.backbone.layer4.(0.downsample.1|\d.bn2).(weight|bias)", name):
                tensor *= length / features.norm(dim=1).mean()
        torch.save(content, tmp_path / "scaled.pt")
        return tmp_path / "scaled.pt"

    return save


def test_lr_30_is_the_papers_protocol(scaled, images, val_images, tmp_path):
    weights, out = scaled(0.3), tmp_path / "m.pt"
    result = mocofast.evaluate(
        weights, images, val_images, "linear", lr=30, epochs=10, cached=True, out=out, **QUICK
    )
    fc = papers_probe(*embedded(weights, images, tmp_path), lr=30, epochs=10)
    torch.testing.assert_close(torch.load(out)["fc.weight"], fc.weight, rtol=1e-3, atol=1e-3)
    queries, truth = embedded(weights, val_images, tmp_path)
    predicted = fc(queries).argmax(1)
    assert result["lr"] == 30
    assert result["top1"] == pytest.approx(100 * (predicted == truth).double().mean().item())
    assert result["balanced"] == pytest.approx(100 * balanced_accuracy_score(truth, predicted))


@pytest.mark.parametrize("length", [0.2, 5])
@pytest.mark.usefixtures("all_blocks")
def test_the_rate_is_the_best_in_a_cross_validation_of_the_training_set(
    scaled, images, val_images, tmp_path, capsys, length
):
    weights, options = scaled(length), {"epochs": 20, "cached": True, **QUICK}
    chosen = mocofast.evaluate(weights, images, val_images, "linear", **options)["lr"]
    listed = re.findall(r"([\d.]+): ([\d.]+)%", capsys.readouterr().err)
    shown = {float(rate): float(percent) for rate, percent in listed}
    assert 30 in shown and shown[chosen] == max(shown.values()) > min(shown.values()) + 10

    features, labels = embedded(weights, images, tmp_path)
    folds = stratified_folds(labels, torch.arange(len(labels)), 5, seed=0)
    # Higher rates oscillate, and there rounding decides.
    for lr in (rate for rate in RATES if rate * length**2 < 5):
        hits = 0
        for held in (folds == fold for fold in range(5)):
            fc = papers_probe(features, labels, lr, 20, seen=~held)
            hits += int((fc(features[held]).argmax(1) == labels[held]).sum())
        assert shown[lr] == hits


def test_the_result_is_that_of_the_chosen_rate_alone_also_on_two_ranks(
    scaled, images, val_images, tmp_path
):
    command = "eval", "linear", scaled(0.05), "--train", images, "--val", val_images
    command += "--epochs=2", "--batch_size=20", "--workers=0", "--precision=fp32"
    command += ("--label_fraction=0.6",)
    searched = cli(*command, "--out", tmp_path / "searched.pt")
    assert cli(*command, "--lr", searched["lr"], "--out", tmp_path / "alone.pt") == searched
    output, _ = run_ranks(2, "-m", "mocofast", *command, "--out", tmp_path / "ranks.pt", "--json")
    assert json.loads(output) == searched
    wanted = torch.load(tmp_path / "alone.pt")["fc.weight"]
    for name in "searched.pt", "ranks.pt":
        found = torch.load(tmp_path / name)["fc.weight"]
        assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("cached", [[], ["--cached"]], ids=str)
def test_one_image_of_each_class_is_enough_also_on_two_ranks(untrained, images, tmp_path, cached):
    for folder in sorted(images.iterdir())[:3]:
        for part, file in zip(("train", "val"), sorted(folder.iterdir()), strict=False):
            (tmp_path / part / folder.name).mkdir(parents=True)
            shutil.copy(file, tmp_path / part / folder.name)
    command = "eval", "linear", untrained, "--train", tmp_path / "train", "--val", tmp_path / "val"
    command += "--epochs=2", "--workers=0", *cached
    for result in cli(*command), json.loads(run_ranks(2, "-m", "mocofast", *command, "--json")[0]):
        assert (result["images"], result["train_images"], result["lr"]) == (3, 3, 0.3)
