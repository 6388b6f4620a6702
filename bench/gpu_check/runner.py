"""Run all tests and benchmarks that need a real GPU: `python -m mocofast.bench.gpu_check`.

The check works from a checkout, with no installation. Each part runs in its own process with a time
limit, so one failure hides no other. Logs and measurements are written to disk as they come, so a
part that runs out of time keeps what it has measured.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from mocofast.base.files import atomic_write
from mocofast.bench.gpu_check.parts import Part, Setting, first_round, on_request, second_round
from mocofast.bench.run import pair_with_baselines
from mocofast.bench.stamp import stamp
from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.tools.synthetic import write_patterns
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import local_device
from mocofast.engine.metrics.json_lines import read_rows

CHECKOUT = Path(__file__).resolve().parents[2]


def run_part(part: Part, out: Path, deadline: float = math.inf) -> dict[str, Any]:
    """Run one part's commands, logging to `out`, and return its status, duration and findings."""
    started = time.monotonic()
    deadline = min(deadline, started + part.limit_s)
    if deadline <= started:
        return {"status": "not run: the time budget is spent"}
    status = "ok"
    with (out / f"{part.name}.log").open("wb") as log:
        for command in part.commands:
            if (status := _run_command(command, log.fileno(), deadline)) != "ok":
                break
    findings = part.judge()
    if status == "ok" and "problem" in findings:
        status = f"failed: {findings['problem']}"
    return {"status": status, "seconds": round(time.monotonic() - started), **findings}


def _run_command(command: list[str], log: int, deadline: float) -> str:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, process_group=0
    ) as process:
        try:
            code = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            _stop(process)
            return "timed out"
    return f"failed with status {code}" if code else "ok"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and all its descendants, so that none of them stays on the GPU.

    Killing the process group is not enough, because torchrun gives each rank its own process group.
    """
    descendants = _descendants(process.pid)
    os.killpg(process.pid, signal.SIGKILL)
    for pid in descendants:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):  # The thread may have just ended.
            children += map(int, (thread / "children").read_text().split())
    return children + [each for child in children for each in _descendants(child)]


def run_parts(parts: list[Part], report: dict[str, Any], out: Path, deadline: float) -> bool:
    """Run the parts of the GPU check in order, and return whether all of them passed.

    After each part, update `report` and write it to `gpu-check.json` in `out`.
    """
    spare_s = 0.0
    # Consecutive parts that measure no times run concurrently.
    for _, group in groupby(parts, key=lambda part: part.timed and part.name):
        # Time that one part leaves unused goes to the next, and can at most double its limit.
        together = [replace(p, limit_s=p.limit_s + min(spare_s, p.limit_s)) for p in group]
        started = time.monotonic()
        with ThreadPoolExecutor(len(together)) as pool:
            results = pool.map(partial(run_part, out=out, deadline=deadline), together)
            for part, result in zip(together, results, strict=True):
                report["parts"][part.name] = result
                measured = [read_rows(out / f"{name}.jsonl") for name in report["parts"]]
                report["rows"] = pair_with_baselines([row for rows in measured for row in rows])
                with atomic_write(out / "gpu-check.json") as file:
                    file.write(json.dumps(report, indent=1).encode())
                print(f"{part.name}: {result['status']}", flush=True)
        spare_s = max(0, max(part.limit_s for part in together) - (time.monotonic() - started))
    return all(report["parts"][part.name]["status"] == "ok" for part in parts)


def _open_report(out: Path, heading: dict[str, Any]) -> dict[str, Any]:
    """Return a report that starts with `heading`, keeping any matching earlier results in `out`.

    Earlier parts are kept if their heading is the same, which includes the commit, the GPU and the
    date. So the check's two rounds can be run by separate commands.
    """
    path = out / "gpu-check.json"
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    same = all(earlier.get(key) == value for key, value in heading.items())
    return {**heading, "parts": earlier["parts"] if same else {}}


def _at_least_one_batch(images: Path, scratch: Path) -> Path:
    """Return `images`, or a list file that repeats them if they are too few to fill one batch."""
    index, batch = open_index(images), Config().train.batch_size
    if len(index) >= batch:
        return images
    repeated = scratch / "images.txt"
    paths = (index.path(sample % len(index)) for sample in range(batch))
    repeated.write_text("\n".join(paths), encoding="utf-8", errors="surrogateescape")
    return repeated


def _make_parser() -> argparse.ArgumentParser:
    def absolute(path: str) -> Path:
        return Path(path).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help="the parts to run; by default, those of both rounds")
    add("--round", type=int, choices=(1, 2), help="1: ours and eager baselines; 2: compiled ones")
    add("--out", type=absolute, default="runs/gpu-check", help="the folder for the results")
    add("--budget", type=float, default=math.inf, help="seconds for all parts together")
    add("--images", type=absolute, help="photographs for the loaders; by default, generated ones")
    add("--cifar10", type=absolute, help="a folder with train/ and test/: adds 20 epochs on it")
    add("--toy", action="store_true", help="tiny sizes, to test the check on a CPU")
    return parser


def _choose_parts(arguments: argparse.Namespace, setting: Setting) -> list[Part]:
    rounds = {1: first_round(setting), 2: second_round(setting)}
    known = {part.name: part for part in (*rounds[1], *rounds[2], *on_request(setting))}
    if unknown := set(arguments.parts) - known.keys():
        _make_parser().error(f"no part {min(unknown)}; choose from {', '.join(known)}")
    if arguments.parts:
        parts = [known[name] for name in arguments.parts]
    else:
        parts = rounds.get(arguments.round, rounds[1] + rounds[2])
    # The parts' own time limits are meant for a whole run on a GPU, so they are raised here.
    if arguments.parts or arguments.toy:
        parts = [replace(part, limit_s=max(part.limit_s, 600)) for part in parts]
    return parts


def main() -> int:
    arguments = _make_parser().parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        _make_parser().error("there is no CUDA GPU")
    deadline, device, out = time.monotonic() + arguments.budget, local_device(), arguments.out
    out.mkdir(parents=True, exist_ok=True)
    report = _open_report(out, {**stamp(device), "toy": arguments.toy})
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        images = arguments.images or write_patterns(scratch / "images", 48, (375, 500), seed=0)
        setting = Setting(
            toy=arguments.toy,
            out=out,
            scratch=scratch,
            images=_at_least_one_batch(images, scratch),
            backend=choose_loader(DataConfig(), device).backend,
            cifar10=arguments.cifar10,
        )
        parts = _choose_parts(arguments, setting)
        for part in parts:
            report["parts"].pop(part.name, None)
            setting.measurements(part.name).unlink(missing_ok=True)
        return 0 if run_parts(parts, report, out, deadline) else 1
