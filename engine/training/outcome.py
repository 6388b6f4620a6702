"""The result of a pretraining job: how far it got, and whether kNN accuracy has improved."""

import shlex
from dataclasses import dataclass, replace
from typing import Literal

from mocofast.data.dataset import FROM_PYTHON
from mocofast.data.source import Source
from mocofast.engine.checkpoint.files import list_checkpoints, step_of
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.metrics.gain import best_row, comparable, describe_gain, describe_teacher
from mocofast.engine.metrics.run_log import RunLog


@dataclass(frozen=True)
class Outcome:
    """The result of a pretraining job: the step that it reached, and kNN accuracy before and after.

    `interrupted` means that a signal stopped the run early. The same call then continues it.

    The accuracies are in percent, and None where they were not measured. `knn_margin` is the 95%
    margin of the change from before to after. `knn_by` says which images were classified: the
    monitor's, or a sample of the run's own.
    """

    step: int
    total_steps: int
    interrupted: bool
    knn_before: float | None = None
    knn_after: float | None = None
    knn_margin: float | None = None
    verdict: tuple[str, ...] = ()  # The result in words, as lines to print.
    knn_by: Literal["monitor", "sample"] | None = None
    knn_teacher: float | None = None  # The kNN accuracy of `model.teacher` on the same images.


def measured(ended: Outcome, run_log: RunLog, folder: RunFolder, by_monitor: bool) -> Outcome:
    """Return `ended` with the kNN accuracies from the run's log, and a verdict in words.

    With `by_monitor`, they are those on the monitor's images. Otherwise they are those on a sample
    of the run's own images.
    """
    own = comparable(run_log.knn_rows)
    rows = comparable(run_log.monitor_rows) if by_monitor else own
    of_teacher = [
        row for row in run_log.teacher_rows if rows and row["sample"] == rows[-1]["sample"]
    ]
    if of_teacher:
        ended = replace(ended, knn_teacher=of_teacher[-1]["top1"])
    if rows:
        before = rows[0]["top1"] if rows[0]["step"] == 0 else None
        ended = replace(ended, knn_before=before, knn_by="monitor" if by_monitor else "sample")
    if not rows or rows[-1]["step"] != ended.step:
        cut_short = "The final kNN accuracy is not measured yet. Run the same command again for it."
        return replace(ended, verdict=() if ended.interrupted else (cut_short,))
    last, best, verdict = rows[-1], best_row(rows), [describe_gain(rows)]
    if ended.knn_before is None:
        verdict.append(
            "There is no verdict on whether training helped, because step 0 was not measured in "
            "the same way."
        )
    verdict += map(describe_teacher, of_teacher[-1:])
    for path in list_checkpoints(folder.checkpoints):
        if step_of(path) == best["step"] != ended.step:
            verdict.append(
                f"{path} measured {best['top1']:.1f}%, the best in training, and is kept."
            )
    if by_monitor and own and own[-1]["step"] == ended.step:
        verdict.append(describe_gain(own, with_verdict=False))
    figures = {"knn_after": last["top1"], "knn_margin": last["change_margin"]}
    return replace(ended, **figures, verdict=tuple(verdict))


def unmeasured(ended: Outcome, folder: RunFolder, source: Source, config: Config) -> Outcome:
    """Return `ended` with a verdict that explains why no kNN accuracy was measured.

    The verdict also suggests a `mocofast similar` command that shows what training has changed.
    """
    model, root = config.model, config.data.root
    start, arch = str(folder.start) if folder.start.exists() else model.init, model.arch
    before: tuple[str, ...] = ("--before", start) if start else ()
    dataset = "IMAGES" if source.location.startswith(FROM_PYTHON) else source.location
    own = ("--arch", "import:MODULE:FUNCTION" if arch.startswith("python:") else arch)
    before += own if model.is_own else ()
    data = ("--data", dataset, *(("--root", root) if root else ()))
    words = folder.path, *before, *data, "--out", folder.path / "similar.png"
    cause = "The images have no classes"
    if len(source.labels.classes) > 1:
        cause = "Fewer than two classes have two unrelated images each"
    verdict = (
        f"{cause}, so no accuracy was measured. To see what training has changed:",
        f"  mocofast similar {shlex.join(map(str, words))}",
    )
    return replace(ended, verdict=verdict)
