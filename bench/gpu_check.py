"""Everything that needs a GPU, from a bare checkout: `python -m mocofast.bench.gpu_check`.

Each part is a process of its own with a time limit, so one failure hides no other. Parts that
time nothing run first and side by side, while torch.compile's cache fills. The rest run alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mocofast.bench.stamp import stamp
from mocofast.data.synthetic import write_patterns
from mocofast.engine.ranks import local_device
from mocofast.engine.run_folder import RunFolder, read_rows

CHECKOUT = Path(__file__).resolve().parents[1]
# The authors' log of their CIFAR-10 demo: epoch to kNN accuracy on the head's outputs.
PUBLISHED_KNN = {1: 31.98, 2: 33.52, 3: 34.71, 5: 37.95, 10: 48.03, 15: 54.84, 20: 61.38}
_KNN_MARGIN = 3.0
_MOCOFAST = (sys.executable, "-m", "mocofast")
_ONE_RANK_GROUP = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1"),
    *(
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "-m",
        "mocofast",
    ),
)


class Part(NamedTuple):
    name: str
    limit_s: int
    commands: list[tuple[str, ...]]
    timed: bool = False


def list_parts(toy: bool, images: str, scratch: Path, cifar10: str | None) -> Iterator[Part]:
    """In order of importance, since the time budget may cut the last ones off."""
    quick = ("--quick",) if toy else ()
    small = (
        *("--json", "--data.path", images, "--model.arch=resnet18", "--data.image_size=32"),
        *("--train.batch_size=16", "--moco.bn_group_size=8", "--moco.queue_size=32"),
    )

    def bench(suite: str, select: str = "") -> list[tuple[str, ...]]:
        return [
            (
                *_MOCOFAST,
                "bench",
                suite,
                "--json",
                *quick,
                "--select",
                select,
                "--data.path",
                images,
            )
        ]

    tests = ("tests/gpu", "tests/kernels/test_sgd.py") if toy else ("tests/gpu", "tests/kernels")
    pytest = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not compiles")
    train = (
        *_ONE_RANK_GROUP,
        "pretrain",
        *small,
        "--train.log_every=1",
        "--out",
        f"{scratch}/resume",
    )
    audit = (*_MOCOFAST, "bench", "audit", *((*small, "--sm") if toy else ("--json",)))
    yield Part("doctor", 200, [(*_MOCOFAST, "doctor", "--json")])
    yield Part("resume", 200, [(*train, f"--train.stop_at_step={step}") for step in (2, 4)])
    yield Part("tests", 200, [(*pytest, *tests)])
    yield Part("audit", 200, [audit])
    if not toy:
        yield Part("warm-kernels", 200, bench("kernels", "tuned or ours"))
        yield Part("warm-grouped", 200, bench("step", "batch256 and tuned and not whole"))
        yield Part("warm-whole", 200, bench("step", "batch256 and whole"))
        yield Part("warm-small", 200, bench("step", "batch32 and whole"))
        yield Part("step256", 150, bench("step", "batch256"), timed=True)
    yield Part("kernels", 120, bench("kernels"), timed=True)
    yield Part("step32", 90, bench("step", "batch32"), timed=True)
    yield Part("data", 90, bench("data"), timed=True)
    yield Part("job", 90, bench("step", "job"), timed=True)
    shuffle = (*_ONE_RANK_GROUP, "bench", "shuffle", "--json", *quick)
    yield Part("shuffle", 60, [shuffle], timed=True)
    if cifar10:
        run = (
            *(*_MOCOFAST, "pretrain", "--json", "--preset=cifar10", f"--out={scratch}/cifar10"),
            *(f"--data.path={cifar10}/train", f"--monitor.train={cifar10}/train"),
            *(f"--monitor.val={cifar10}/test", "--monitor.features=head", "--monitor.every=5"),
            f"--train.stop_at_step={max(PUBLISHED_KNN) * (50_000 // 512)}",
        )
        yield Part("cifar10", 300, [run], timed=True)


def run_part(part: Part, limit_s: float, log: Path) -> dict[str, Any]:
    started, output = time.monotonic(), ""
    result: dict[str, Any] = {"status": "ok"}
    with log.open("w", encoding="utf-8") as stream:
        for command in part.commands:
            with subprocess.Popen(
                command,
                cwd=CHECKOUT,
                stdout=subprocess.PIPE,
                stderr=stream,
                text=True,
                process_group=0,
            ) as process:
                try:
                    output = process.communicate(timeout=started + limit_s - time.monotonic())[0]
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    return {"status": f"timed out after {limit_s:.0f} s"}
            stream.write(output)
            if process.returncode:
                result["status"] = f"failed with status {process.returncode}"
                break
    last_line = output.strip().rpartition("\n")[2]
    result["output"] = json.loads(last_line) if last_line.startswith("{") else last_line
    return result | {"seconds": round(time.monotonic() - started)}


def judge(name: str, metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """The verdict on a part whose commands trained a run."""
    if name == "resume":
        steps = [row["step"] for row in metrics if row["loss"] is not None]
        return {} if steps == [1, 2, 3, 4] else {"status": f"failed: it logged steps {steps}"}
    ours = {row["epoch"]: row["knn_top1"] for row in metrics if "knn_top1" in row}
    curve = {
        e: {"ours": ours[e], "published": PUBLISHED_KNN[e]} for e in PUBLISHED_KNN if e in ours
    }
    last = max(PUBLISHED_KNN)
    close = ours.get(last, 0) >= PUBLISHED_KNN[last] - _KNN_MARGIN
    return {"curve": curve, "status": "ok" if close else "failed: below the published curve"}


def check(part: Part, scratch: Path, deadline: float) -> dict[str, Any]:
    limit_s = min(part.limit_s, deadline - time.monotonic())
    if limit_s <= 0:
        return {"status": "not run: the time budget is spent"}
    result = run_part(part, limit_s, scratch / f"{part.name}.log")
    if part.name.startswith("warm-"):
        result.pop("output", None)  # Timed beside other work, so it means nothing.
    if result["status"] == "ok" and part.name in ("resume", "cifar10"):
        result |= judge(part.name, read_rows(RunFolder(scratch / part.name).metrics))
    return result


def _save(report: dict[str, Any], scratch: Path, out: Path) -> None:
    (out / "gpu-check.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
    logs = [f"===== {log.stem}\n".encode() + log.read_bytes() for log in scratch.glob("*.log")]
    (out / "gpu-check.log").write_bytes(b"\n".join(logs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for the results")
    parser.add_argument("--budget", type=int, default=460, help="seconds for all parts")
    parser.add_argument("--images", help="photographs for the loaders; by default, generated ones")
    parser.add_argument("--cifar10", help="a folder with train/ and test/: adds 20 epochs on it")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to test the check on a CPU")
    arguments = parser.parse_args()
    deadline, results = time.monotonic() + arguments.budget, {}
    report = {**stamp(local_device()), "toy": arguments.toy}
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        images = arguments.images or write_patterns(scratch / "images", 48, (375, 500), seed=0)
        cifar10 = arguments.cifar10 and os.path.abspath(arguments.cifar10)
        parts = {
            p.name: p for p in list_parts(arguments.toy, os.path.abspath(images), scratch, cifar10)
        }
        if unknown := set(arguments.parts) - set(parts):
            parser.error(f"no part {min(unknown)}; choose from {', '.join(parts)}")
        chosen = [parts[name] for name in arguments.parts or parts]
        if arguments.toy or arguments.parts:  # The parts' own limits suit a whole run on a GPU.
            chosen = [part._replace(limit_s=arguments.budget) for part in chosen]
        rounds = [[p for p in chosen if not p.timed], *([p] for p in chosen if p.timed)]
        with ThreadPoolExecutor(len(chosen)) as pool:
            for together in rounds:
                outcomes = pool.map(partial(check, scratch=scratch, deadline=deadline), together)
                for part, result in zip(together, outcomes, strict=True):
                    results[part.name] = result
                    print(f"{part.name}: {result['status']}", flush=True)
                _save(report | {"parts": results}, scratch, arguments.out)
    return int(any(result["status"] != "ok" for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
