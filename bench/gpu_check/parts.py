"""The parts that the GPU check runs, in order of importance, and how each result is judged."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mocofast.bench.run import pytest_arguments
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.metrics.json_lines import read_rows

Command = list[str]
Findings = dict[str, Any]  # A part's results. They include a "problem" if the part has failed.

# The authors' log of their CIFAR-10 demo: epoch to kNN accuracy on the head's outputs.
PUBLISHED_KNN = {1: 31.98, 2: 33.52, 3: 34.71, 5: 37.95, 10: 48.03, 15: 54.84, 20: 61.38}
_KNN_MARGIN = 3.0
_PYTHON = [sys.executable, "-m"]
_ON_A_ONE_RANK_GROUP = [
    *_PYTHON,
    "torch.distributed.run",
    "--nproc-per-node=1",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "-m",
]
_SMALL_RUN = {
    "model.arch": "resnet18",
    "data.image_size": 32,
    "train.batch_size": 16,
    "moco.bn_group_size": 8,
    "moco.queue_size": 32,
}


@dataclass(frozen=True)
class Part:
    """One part of the GPU check: commands that run in order, within a time limit.

    `judge` then reads the files that they wrote and returns the findings, even if the time ran out.
    """

    name: str
    limit_s: float
    commands: list[Command]
    judge: Callable[[], Findings] = dict
    timed: bool = True  # Whether it measures speed. Only parts that do not may share the GPU.


@dataclass(frozen=True)
class Setting:
    toy: bool
    out: Path
    scratch: Path
    images: Path  # A dataset with at least one batch of images.
    backend: str
    cifar10: Path | None

    def measurements(self, part: str) -> Path:
        return self.out / f"{part}.jsonl"

    @property
    def no_fallback(self) -> dict[str, Any]:
        """The config keys that demand Triton kernels and a CUDA graph, or none at toy size.

        A run never replaces a fast path that was asked for by name with a slower one.
        """
        return {} if self.toy else {"train.kernels": "triton", "train.cuda_graph": True}

    def bench(self, name: str, limit_s: int, suite: str, select: str, group: bool = False) -> Part:
        arguments = pytest_arguments(
            [suite], self.measurements(name), self.toy, select, self.images
        )
        python = _ON_A_ONE_RANK_GROUP if group else _PYTHON
        strict = [] if self.toy else ["--no-fallback"]
        return Part(name, limit_s, [[*python, "pytest", *arguments, *strict]])

    def pretrain(self, name: str, preset: str, keys: dict[str, Any]) -> Command:
        keys = {"data.path": self.images, "out": self.scratch / name, **self.no_fallback, **keys}
        return [*_ON_A_ONE_RANK_GROUP, "mocofast", "pretrain", f"--preset={preset}", *_flags(keys)]

    def metrics(self, name: str) -> list[dict[str, Any]]:
        return read_rows(RunFolder(self.scratch / name).metrics)


def _flags(keys: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in keys.items()]


def first_round(setting: Setting) -> list[Part]:
    """Return the first parts to run: our own code, and the baselines that need no compiler.

    The first three parts take at most 240 s together.
    """
    large = "N32" if setting.toy else "N256"
    parts = [
        setting.bench("step", 140, "step", f"{large} and ours and not (folded or job)"),
        setting.bench("job", 40, "step", "job and ours"),
        _pretrain(setting),
        _trace(setting),
        setting.bench("stock-steps", 90, "step", "(eager or paper) and not vit"),
    ]
    if not setting.toy:
        parts.append(setting.bench("step32", 100, "step", "N32 and ours and not (folded or job)"))
        parts.append(setting.bench("step-folds", 120, "step", "folded"))
    parts += [
        _tests(setting),
        _resume(setting),
        _doctor(setting),
        setting.bench("kernels", 90, "kernels", "not tuned"),
        setting.bench("fold", 90, "fold", "not tuned"),
        setting.bench("data", 120, "data", "not bench_storage"),
        setting.bench("host", 90, "host", ""),
        setting.bench("shuffle", 40, "shuffle", "", group=True),
        setting.bench("teacher", 120, "teacher", ""),
    ]
    return [*parts, _cifar10(setting, setting.cifar10)] if setting.cifar10 else parts


def second_round(setting: Setting) -> list[Part]:
    """Return the parts that use `torch.compile`, which must have the GPU to themselves.

    The compiler times its candidate kernels and caches its choices, so other work would distort
    them.
    """
    whole_batch = "whole and not max"
    parts = [
        setting.bench("tuned-step", 300, "step", f"N256 and {whole_batch}"),
        setting.bench("tuned-step32", 300, "step", f"N32 and {whole_batch}"),
        setting.bench("tuned-grouped", 300, "step", "N256 and tuned and not (whole or ours)"),
        setting.bench("tuned-kernels", 300, "kernels", "tuned"),
        setting.bench("tuned-fold", 300, "fold", "tuned"),
    ]
    parts.append(setting.bench("vit", 600, "step", "vit"))  # Our ViT is compiled too.
    return parts[1:2] if setting.toy else parts


def on_request(setting: Setting) -> list[Part]:
    # The tuner gets the other parts' settings, or those parts would not find its stored choices.
    tune = [*_PYTHON, "mocofast", "tune", "--json", *_flags(setting.no_fallback)]
    return [
        setting.bench("max-autotune", 1800, "step", "N256 and autotune"),
        Part("tune", 1200, [tune, [*tune, "--train.batch_size=32"]]),
    ]


def _pretrain(setting: Setting) -> Part:
    """Return the part that runs a short `mocofast pretrain` job, started as a user would.

    The earlier part `step` has already tuned this job's settings.
    """
    steps, every = (2, 1) if setting.toy else (100, 10)
    keys = {"data.backend": setting.backend, "train.stop_at_step": steps, "train.log_every": every}
    # The batch and queue sizes are set explicitly. Otherwise they would shrink to suit the small
    # dataset, and the job would not be the one that was tuned.
    v2 = Config.preset("v2")
    sizes = {"train.batch_size": v2.train.batch_size, "moco.queue_size": v2.moco.queue_size}
    command = setting.pretrain("pretrain", "v2", keys | (_SMALL_RUN if setting.toy else sizes))
    wanted = range(every, steps + 1, every)
    return Part("pretrain", 60, [command], lambda: judge_run(setting.metrics("pretrain"), wanted))


def _resume(setting: Setting) -> Part:
    keys = {**_SMALL_RUN, "data.backend": setting.backend, "train.log_every": 1}
    commands = [setting.pretrain("resume", "v2", keys | {"train.stop_at_step": n}) for n in (2, 4)]

    def judge() -> Findings:
        return judge_run(setting.metrics("resume"), range(1, 5))

    return Part("resume", 200, commands, judge, timed=False)


def judge_run(metrics: list[dict[str, Any]], wanted_steps: range) -> Findings:
    good_steps = [row["step"] for row in metrics if row["loss"] is not None]
    if good_steps == list(wanted_steps):
        return {"metrics": metrics}
    return {"metrics": metrics, "problem": f"it logged a loss at steps {good_steps}"}


def _trace(setting: Setting) -> Part:
    keys = json.dumps(_SMALL_RUN if setting.toy else setting.no_fallback)
    return Part(
        "trace", 60, [[*_PYTHON, "mocofast.bench.gpu_check.step_trace", str(setting.out), keys]]
    )


def _tests(setting: Setting) -> Part:
    chosen = ["tests/kernels/test_crop.py"] if setting.toy else ["tests/gpu", "tests/kernels"]
    pytest = [*_PYTHON, "pytest", "-v", "-pno:cacheprovider", "-m", "not compiles", *chosen]
    return Part("tests", 400, [pytest], timed=False)


def _doctor(setting: Setting) -> Part:
    def judge() -> Findings:
        lines = (setting.out / "doctor.log").read_text("utf-8", "replace").splitlines()
        reports = [json.loads(line) for line in lines if line.startswith("{")]
        return judge_doctor(reports[-1]["fast_paths"]) if reports and not setting.toy else {}

    return Part("doctor", 200, [[*_PYTHON, "mocofast", "doctor", "--json"]], judge, timed=False)


def judge_doctor(fast_paths: dict[str, str]) -> Findings:
    broken = [name for name, state in fast_paths.items() if "kernel" in name and state != "ok"]
    problem = {"problem": f"not working: {', '.join(broken)}"} if broken else {}
    return {"fast_paths": fast_paths, **problem}


def _cifar10(setting: Setting, folder: Path) -> Part:
    keys = {
        "data.path": folder / "train",
        "monitor.train": folder / "train",
        "monitor.val": folder / "test",
        "monitor.features": "head",
        "monitor.every": 5,
        "train.stop_at_step": max(PUBLISHED_KNN) * (50_000 // 512),
    }
    command = setting.pretrain("cifar10", "cifar10", keys)
    return Part("cifar10", 300, [command], lambda: judge_curve(setting.metrics("cifar10")))


def judge_curve(metrics: list[dict[str, Any]]) -> Findings:
    ours = {row["epoch"]: row["knn_top1"] for row in metrics if "knn_top1" in row}
    curve = {
        epoch: {"ours": ours[epoch], "published": published}
        for epoch, published in PUBLISHED_KNN.items()
        if epoch in ours
    }
    last = max(PUBLISHED_KNN)
    if ours.get(last, 0) >= PUBLISHED_KNN[last] - _KNN_MARGIN:
        return {"curve": curve}
    return {"curve": curve, "problem": "it ends below the published curve"}
