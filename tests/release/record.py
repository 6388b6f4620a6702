"""Records what a release offers and stores, for the tests beside this file.

Run it with that release, and nothing newer, on the path:

    OMP_NUM_THREADS=1 PYTHONPATH=RELEASE python tests/release/record.py tests/release/COMMIT

With `--surface` at the end, it also records the commands, config keys and Python names.
"""

import inspect
import json
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mocofast
import mocofast.kernels
from mocofast.cli import main

PRESETS = ("v1", "v2", "cifar10", "cifar10-cpu")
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


def help_text(command):
    with redirect_stdout(StringIO()) as output, suppress(SystemExit):
        main([*command.split(), "--help"])
    return output.getvalue()


def describe_command(command):
    """Each argument's default and choices, from the parser that the command declares."""
    from mocofast.arguments import Parser
    from mocofast.commands import COMMANDS

    parser = Parser(command)
    COMMANDS[command].declare(parser)
    described = {}
    for action in parser._actions:
        choices = action.choices or re.findall(r"'(\S+?)'", str(getattr(action, "_typehint", "")))
        for name in action.option_strings or [action.dest]:
            described[name] = {"default": action.default, "choices": sorted(choices)}
    return json.loads(json.dumps(described))


def parameters_of(function):
    return list(inspect.signature(function).parameters)


def surface():
    commands = re.findall(r"^  (\w+(?: \w+)?)  ", help_text(""), re.MULTILINE)
    described = {command: describe_command(command) for command in commands}
    config_keys = {name: spec for name, spec in described["pretrain"].items() if "." in name}
    functions = (
        *(mocofast.pretrain, mocofast.load_backbone, mocofast.Config),
        *(mocofast.Config.preset, mocofast.Config.override),
        *(mocofast.kernels.ema_update_, mocofast.kernels.queue_info_nce),
    )
    return {
        "config_keys": config_keys,
        "take_config_keys": [c for c in commands if config_keys.keys() <= described[c].keys()],
        "commands": {
            command: {n: spec for n, spec in arguments.items() if spec != config_keys.get(n)}
            for command, arguments in described.items()
        },
        "presets": {name: asdict(mocofast.Config.preset(name)) for name in PRESETS},
        "names": {"mocofast": mocofast.__all__, "mocofast.kernels": mocofast.kernels.__all__},
        "parameters": {f.__qualname__: parameters_of(f) for f in functions},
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


def record_run(name, stored):
    run, (changes, watched) = stored / name, RUNS[name]
    config = mocofast.Config().override(RECIPE).override(changes)
    config = config.override({"data.path": stored / "images"})
    mocofast.pretrain(config.override({"out": run, "train.stop_at_step": STORED_STEP}))
    make_compressible(max(run.glob("checkpoints/*.pt")))
    pretend_tuned(run / "choices.json")

    continued = shutil.copytree(run, stored.parent / name)
    mocofast.pretrain(config.override({"out": continued, "train.stop_at_step": LAST_STEP}))
    tensors = torch.load(max(continued.glob("checkpoints/*.pt")))["tensors"]
    rows = map(json.loads, (continued / "metrics.jsonl").read_text().splitlines())
    return {
        "losses": [row["loss"] for row in rows],
        "tensors": {each: tensors[each].tolist() for each in watched},
        "features": mocofast.load_backbone(run)(probe_image())[0, :32].tolist(),
    }


def probe_image():
    return torch.linspace(-2, 2, 3 * 40 * 40).view(1, 3, 40, 40)


def record(target, with_surface):
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stored = Path(scratch, "stored")
        write_images(stored / "images")
        main(["data", "pack", f"{stored}/images", f"--out={stored}/packed", "--shard_size=20"])
        results = {name: record_run(name, stored) for name in RUNS}
        with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
            archive.add(stored, ".")
    (target / "results.json").write_text(json.dumps(results) + "\n")
    if with_surface:
        (target / "surface.json").write_text(json.dumps(surface()) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]), with_surface="--surface" in sys.argv)
