"""Records what a release stores, and how it continues from there, for the tests beside this file.

Run it with that release, and nothing newer, on the path:

    OMP_NUM_THREADS=1 PYTHONPATH=RELEASE python tests/release/record.py tests/release/COMMIT

If the folder already has its stored runs, only `results.json` is recorded again.

Each recorded step starts from the stored weights. Over several steps, rounding would flip some
ReLUs, and another kind of CPU would then give visibly different losses. Within one step it cannot.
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

STORED_STEP, LAST_STEP = 2, 6
RECIPE = {
    "model.arch": "resnet8",
    "data": {"image_size": 40, "workers": 0},
    "moco": {"queue_size": 40, "momentum": 0.9, "bn_group_size": 8, "dim": 16},
    "optim.lr": 0.001,
    "train": {"batch_size": 16, "epochs": 3, "precision": "fp32", "log_every": 1},
}
# Each run's preset, its dataset, and its changes to the recipe.
RUNS = {
    "moco": ("v2", "images", {}),
    "growing": ("fast", "images", {"model.head_width": 32, "data.backend": "memory"}),
    "bands": ("v2", "bands", {"data.channels": 5, "augment.rot90_p": 0.5}),
    "groups": ("v2", "groups.csv", {"data.group_column": "scene"}),
}
# The tensors whose values after a step are recorded, where a run has them.
WATCHED = (
    *(f"{kind}.head.2.bias" for kind in ("query", "velocity")),
    *(f"{kind}.predictor.1.bias" for kind in ("query", "velocity", "exp_avg", "exp_avg_sq")),
    *("query.backbone.bn1.running_var", "key.head.1.running_var"),
)


def write_datasets(stored):
    """Some images are far larger than their views, so that a change in decoding would show."""
    rng, table = np.random.default_rng(0), ["path,scene"]
    (stored / "bands").mkdir(parents=True)
    for number in range(36):
        suffix, scale = (("png", 1), ("png", 25), ("png", 25), ("jpg", 48))[number % 4]
        name = f"images/{('cat', 'dog', 'é')[number % 3]}/{number}.{suffix}"
        (stored / name).parent.mkdir(parents=True, exist_ok=True)
        colours = rng.integers(0, 256, (9, 11, 3), dtype=np.uint8)
        Image.fromarray(colours.repeat(scale, 0).repeat(scale, 1)).save(stored / name)
        table.append(f"{name},{number // 4}")
        np.save(stored / f"bands/{number}.npy", rng.integers(0, 4000, (9, 11, 5), dtype=np.uint16))
    (stored / "groups.csv").write_text("\n".join(table), encoding="utf-8")


def make_compressible(path):
    """Repeat each matrix's first values, so that the weights compress to a few kilobytes."""
    content = torch.load(path)
    for name, tensor in content["tensors"].items():
        if name.startswith(("query.", "key.", "velocity.", "exp_avg")) and tensor.ndim > 1:
            values = tensor.flatten()[torch.arange(tensor.numel()) % 127]
            # Centred, or a negative mean could switch off a whole layer's ReLUs.
            tensor.copy_(values.view(tensor.shape) - values.mean())
    torch.save(content, path)


def pretend_tuned(path):
    """A choice other than the default shows whether a later release reads the file."""
    stored = json.loads(path.read_text())
    stored["choices"]["optimizer"] = "torch"
    path.write_text(json.dumps(stored, indent=1))


def store_runs(stored, file):
    write_datasets(stored)
    main(["data", "pack", f"{stored}/images", f"--out={stored}/packed", "--shard_size=20"])
    for name, (preset, dataset, changes) in RUNS.items():
        run = stored / name
        places = {"data.path": stored / dataset, "out": run, "train.stop_at_step": STORED_STEP}
        mocofast.pretrain(
            mocofast.Config.preset(preset).override(RECIPE).override(changes | places)
        )
        for weights in (*run.glob("checkpoints/*.pt"), *run.glob("start.pt")):
            make_compressible(weights)
        for choices in run.glob("choices*.json"):
            pretend_tuned(choices)
    with tarfile.open(file, "w:xz") as archive:
        archive.add(stored, ".")


def stored_runs(stored):
    """Return each run's folder, by its name."""
    return {file.parent.name: file.parent for file in sorted(stored.rglob("config.yaml"))}


def newest_checkpoint(run):
    return max(run.glob("checkpoints/step-*.pt"))


def skip_to(run, step):
    """Give the stored state the number of a later step, with that step's images and rates."""
    content = torch.load(path := newest_checkpoint(run))
    path.unlink()
    torch.save(content | {"step": step}, path.with_name(f"step-{step:09d}.pt"))


def continue_until(run, dataset, step):
    """Return the last step's row of metrics, and the watched tensors after it."""
    options = f"--out={run}", f"--data.path={dataset}", f"--train.stop_at_step={step}"
    # Every release has the torch forms of BatchNorm and of the colours.
    assert not main(["pretrain", f"--config={run}/config.yaml", *options, "--train.kernels=torch"])
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    tensors = torch.load(newest_checkpoint(run))["tensors"]
    watched = {name: tensors[name].tolist() for name in WATCHED if name in tensors}
    metrics = {key: row[key] for key in ("step", "loss", "lr", "image_size") if key in row}
    return {"row": metrics, "tensors": watched}


def probe_features(weights, channels):
    image = torch.linspace(-2, 2, channels * 40 * 40).view(1, channels, 40, 40)
    return mocofast.load_backbone(weights)(image)[0, :32].tolist()


def results_of(name, run, stored):
    _, dataset, changes = RUNS.get(name, RUNS["moco"])
    channels = changes.get("data.channels", 3)
    results = {"dataset": dataset, "channels": channels, "features": probe_features(run, channels)}
    for which, start in ("next", STORED_STEP), ("last", LAST_STEP - 1):
        copy = shutil.copytree(run, stored.parent / f"{name}-{which}")
        skip_to(copy, start)
        results[which] = continue_until(copy, stored / dataset, start + 1)
    return results


def record(target):
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stored, file = Path(scratch, "stored"), target / "stored.tar.xz"
        if file.exists():
            shutil.unpack_archive(file, stored, filter="data")
        else:
            store_runs(stored, file)
        results = {name: results_of(name, run, stored) for name, run in stored_runs(stored).items()}
    (target / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
