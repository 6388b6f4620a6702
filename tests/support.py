"""Small configs, and ways to run the command line and real processes."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mocofast import Config, pretrain
from mocofast.cli import main
from mocofast.data.config import AugmentConfig
from mocofast.data.decode import read_picture
from mocofast.data.sampling.views import ViewGroup
from mocofast.engine.models import resnet
from tests.fork_server import WarmPython

CHECKOUT = Path(__file__).resolve().parents[1]
MOCOFAST = (sys.executable, "-m", "mocofast")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
TINY = {
    "model.arch": "resnet18",
    "data.image_size": 32,
    "data.workers": 0,
    "moco.queue_size": 40,
    "moco.momentum": 0.9,
    "moco.bn_group_size": 8,
    "optim.lr": 0.001,
    "train.batch_size": 16,
    "train.precision": "fp32",
    "train.log_every": 1,
}


V3 = {"moco.mechanism": "v3", "moco.bn_group_size": 16, "model.head_width": 32, "moco.dim": 16}
# Code for another process. Two narrow blocks serve as well as twelve.
SHALLOW_VIT = (
    "from mocofast.engine.models import vit\n"
    "vit.TIMM_FORMS['vit_small'][1].update(depth=2, embed_dim=48)"
)


def tiny(images="", out="", changes=None):
    return Config().override({**TINY, "data.path": images, "out": out, **(changes or {})})


def small_run(images, out):
    """Keys that make a preset with v3's heads a run of 6 steps on the `images` fixture."""
    sizes = {"data.image_size": 32, "model.head_width": 32, "moco.dim": 16, "train.epochs": 1}
    kept = "model.arch", "data.workers", "train.batch_size", "train.precision", "train.log_every"
    return {key: TINY[key] for key in kept} | sizes | {"data.path": images, "out": out}


def two_views(augment=None, size=32):
    return (ViewGroup(size=size, recipe=augment or AugmentConfig()),)


def shallow_resnet50(monkeypatch, width=1):
    """One block in each stage, and a second in the first, where the shortcut is no projection."""
    shallow = resnet.ARCHITECTURES["resnet50"]._replace(depths=(2, 1, 1, 1), width=width)
    monkeypatch.setitem(resnet.ARCHITECTURES, "resnet50", shallow)


def flags(images, out, changes=None):
    values = {**TINY, "data.path": images, "out": out, **(changes or {})}
    return [f"--{key}={value}" for key, value in values.items()]


def cli(*words):
    """Run a command in this process, and return its JSON."""
    with redirect_stdout(StringIO()) as output:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def environment(**extra):
    """Several ranks cannot share one GPU, so child processes stay on the CPU."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_INT", "PYTEST_"))}
    return inherited | {"PYTHONPATH": str(CHECKOUT), "CUDA_VISIBLE_DEVICES": "", **extra}


def start(*command, **extra):
    return subprocess.Popen(
        [*map(str, command)],
        env=environment(**extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def start_warm(python, *words, **extra):
    """As `start`, for a command of `sys.executable`, without the seconds that its imports take."""
    assert python == sys.executable
    return WarmPython([*map(str, words)], environment(**extra))


def finish(process, status=0):
    """Returns standard output and standard error."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output, errors


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(commands, start=start_warm):
    """One process for each command, as a scheduler would start them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    size = str(len(commands))
    return [
        start(*command, RANK=str(rank), WORLD_SIZE=size, **shared)
        for rank, command in enumerate(commands)
    ]


def run_ranks(size, *words):
    """`python *words` on each rank. Returns their joined standard output and standard error."""
    ranks = start_ranks([[sys.executable, *words]] * size)
    try:
        outputs, errors = zip(*map(finish, ranks), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    return "".join(outputs), "".join(errors)


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(run, name="metrics.jsonl"):
    path = Path(run, name)
    return [
        json.loads(line) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]
    ]


def losses(run):
    return [row["loss"] for row in rows(run)]


def newest(run):
    return torch.load(max(Path(run, "checkpoints").glob("step-*.pt")), weights_only=True)


def stored_steps(run):
    return sorted(int(path.name[5:14]) for path in Path(run, "checkpoints").glob("step-*.pt"))


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def three_comparable_steps(images, folder, network=None):
    """Config keys for a run whose weights can be compared. Its learning rate changes each step.

    An input within rounding of zero may take either side of a ReLU. In a small random ResNet,
    each such tie moves the gradient by about 1%, and two correct runs are soon 10% apart.
    So this run starts with BN shifts that keep most inputs away from zero.
    """
    # On the simulated device the defaults would take Triton's slow interpreter.
    plain = {"train.kernels": "torch", "train.cuda_graph": False}
    pretrain(tiny(images, folder, {"train.stop_at_step": 4, **plain, **(network or {})}))
    content, path = newest(folder), folder / "weights.pt"
    weights = {n: t for n, t in content["tensors"].items() if n.startswith("query.")}
    for name, tensor in weights.items():
        if ".backbone." in name and name.endswith(".bias"):
            tensor.fill_(3)
    torch.save(content | {"tensors": weights}, path)
    return {
        "model.init": path,
        "moco.momentum": 0.5,
        "optim.lr": 0.003,
        "optim.warmup_epochs": 1,
        "data.backend": "cpu",
        "train.stop_at_step": 3,
    }


def assert_same_training(run, reference, start):
    """The same losses, and each kind of state moved as far from `start`, in the same direction."""
    assert losses(run) == pytest.approx(losses(reference), abs=1e-3)
    ours, theirs, before = (newest(folder)["tensors"] for folder in (run, reference, start))
    assert ours.keys() == theirs.keys()
    for kind in ("query.", "key.", "velocity.", "queue", "bank"):
        for statistics in (False, True):
            names = [n for n in ours if n.startswith(kind) and ("running_" in n) == statistics]
            gap = sum((ours[n] - theirs[n]).square().sum() for n in names) ** 0.5
            moved = sum((theirs[n] - before[n]).square().sum() for n in names) ** 0.5
            assert gap <= 0.01 * moved, (kind, statistics, gap, moved)


def picture(seed, height=60, width=80):
    """Smooth, strongly coloured and different everywhere, with some fine grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + rng.normal(0, 6, (height, width, 1))).clip(0, 255).astype(np.uint8)


def mean_error(first, second):
    return np.abs(np.asarray(first, np.float32) - np.asarray(second, np.float32)).mean()


def decode(*arguments, **options):
    return read_picture(*arguments, **options).pixels
