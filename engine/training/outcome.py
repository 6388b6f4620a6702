"""How a job ended, and whether its run has helped."""

import shlex
from dataclasses import dataclass, replace

from mocofast.data.dataset import FROM_PYTHON
from mocofast.engine.checkpoint.files import list_checkpoints, step_of
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import ModelConfig
from mocofast.engine.metrics.gain import describe_gain
from mocofast.engine.metrics.json_lines import Row


@dataclass(frozen=True)
class Outcome:
    """`interrupted`: a signal stopped the run early, and the same call continues it.

    The accuracies are in percent, and None where they were not measured. `knn_margin` is the
    95% margin of their difference.
    """

    step: int
    total_steps: int
    interrupted: bool
    knn_before: float | None = None
    knn_after: float | None = None
    knn_margin: float | None = None
    verdict: tuple[str, ...] = ()  # The same in words, line by line.


def measured(ended: Outcome, rows: list[Row], folder: RunFolder) -> Outcome:
    has_start = rows and rows[0]["step"] == 0 and rows[0].get("sample") == rows[-1].get("sample")
    before = rows[0]["top1"] if has_start else None
    if not rows or rows[-1]["step"] != ended.step:
        cut_short = "Its kNN accuracy is yet to be measured. The same command does that."
        return replace(ended, knn_before=before, verdict=() if ended.interrupted else (cut_short,))
    last, verdict = rows[-1], [describe_gain(rows)]
    best = max(rows, key=lambda row: (row["step"] > 0, row["top1"], row["step"]))
    for path in list_checkpoints(folder.checkpoints):
        if step_of(path) == best["step"] != ended.step:
            verdict.append(f"{path} measured {best['top1']:.1f}%, and is kept.")
    figures = {"knn_before": before, "knn_after": last["top1"], "knn_margin": last["change_margin"]}
    return replace(ended, **figures, verdict=tuple(verdict))


def unmeasured(ended: Outcome, folder: RunFolder, dataset: str, model: ModelConfig) -> Outcome:
    start, arch = str(folder.start) if folder.start.exists() else model.init, model.arch
    before: tuple[str, ...] = ("--before", start) if start else ()
    dataset = "IMAGES" if dataset.startswith(FROM_PYTHON) else dataset
    own = ("--arch", "import:MODULE:FUNCTION" if arch.startswith("python:") else arch)
    before += own if model.is_own else ()
    words = folder.path, *before, "--data", dataset, "--out", folder.path / "similar.png"
    verdict = (
        "The images have no classes, so no accuracy was measured. To see what has changed:",
        f"  mocofast similar {shlex.join(map(str, words))}",
    )
    return replace(ended, verdict=verdict)
