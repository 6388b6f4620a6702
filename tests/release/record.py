"""Records what a release stores, for the tests beside this file.

Run it with that release, and nothing newer, on the path:

    OMP_NUM_THREADS=1 PYTHONPATH=RELEASE python tests/release/record.py tests/release/COMMIT

If the folder has its runs already, this adds how they continue on this kind of CPU.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mocofast
from mocofast.cli import main

STORED_STEP, LAST_STEP = 2, 5
RECIPE = {
    "model.arch": "resnet18",
    "data": {"image_size": 40, "workers": 0},
    "moco": {"queue_size": 40, "momentum": 0.9, "bn_group_size": 8, "dim": 16},
    "optim.lr": 0.001,
    "train": {"batch_size": 16, "epochs": 3, "precision": "fp32", "log_every": 1},
}
V3 = {"moco.mechanism": "v3", "moco.bn_group_size": 16, "model.head_width": 32}
# Each run's changes to the recipe, and the tensors whose later values are recorded.
RUNS = {
    "moco": ({}, ("query.head.2.bias", "velocity.head.2.bias", "query.backbone.bn1.running_var")),
    "v3": (
        V3 | {"optim.name": "lars", "moco.momentum_schedule": "cosine", "data.order": "shards"},
        ("query.predictor.1.bias", "velocity.predictor.1.bias", "key.head.1.running_var"),
    ),
    "timm": (
        V3
        | {"optim.name": "adamw", "model.arch": "timm/test_efficientnet", "model.drop_path": 0.2},
        ("query.predictor.1.bias", "exp_avg.predictor.1.bias", "exp_avg_sq.predictor.1.bias"),
    ),
}


def write_images(folder):
    """PNGs, which every version of every decoder reads alike."""
    rng = np.random.default_rng(0)
    for number in range(36):
        path = folder / ("cat", "dog", "é")[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (9, 11, 3), dtype=np.uint8)).save(path)


def make_compressible(path):
    """Repeat each tensor's first values, so that 130 MB of weights compress to 100 kB."""
    content = torch.load(path)
    for name, tensor in content["tensors"].items():
        if name.startswith(("query.", "key.", "velocity.", "exp_avg")):
            values = tensor.view(-1)
            values.copy_(values[torch.arange(len(values)) % 127])
    torch.save(content, path)


def pretend_tuned(path):
    """A choice other than the default shows whether a later release reads the file."""
    stored = json.loads(path.read_text())
    stored["choices"]["optimizer"] = "torch"
    path.write_text(json.dumps(stored, indent=1))


def train(name, images, out, step):
    config = mocofast.Config().override(RECIPE).override(RUNS[name][0])
    mocofast.pretrain(
        config.override({"data.path": images, "out": out, "train.stop_at_step": step})
    )


def store_runs(stored, file):
    write_images(stored / "images")
    main(["data", "pack", f"{stored}/images", f"--out={stored}/packed", "--shard_size=20"])
    for name in RUNS:
        train(name, stored / "images", run := stored / name, STORED_STEP)
        make_compressible(max(run.glob("checkpoints/*.pt")))
        pretend_tuned(run / "choices.json")
    with tarfile.open(file, "w:xz") as archive:
        archive.add(stored, ".")


def continue_run(name, stored):
    run, (_, watched) = stored / name, RUNS[name]
    continued = shutil.copytree(run, stored.parent / name)
    train(name, stored / "images", continued, LAST_STEP)
    tensors = torch.load(max(continued.glob("checkpoints/*.pt")))["tensors"]
    rows = map(json.loads, (continued / "metrics.jsonl").read_text().splitlines())
    return {
        "losses": [row["loss"] for row in rows],
        "tensors": {each: tensors[each].tolist() for each in watched},
        "features": mocofast.load_backbone(run)(probe_image())[0, :32].tolist(),
    }


def probe_image():
    return torch.linspace(-2, 2, 3 * 40 * 40).view(1, 3, 40, 40)


def record(target):
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stored, file = Path(scratch, "stored"), target / "stored.tar.xz"
        if file.exists():
            shutil.unpack_archive(file, stored, filter="data")
            out = target / f"results-{torch.backends.cpu.get_cpu_capability().lower()}.json"
        else:
            store_runs(stored, file)
            out = target / "results.json"
        results = {name: continue_run(name, stored) for name in RUNS}
    out.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
