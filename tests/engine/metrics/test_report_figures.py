import json
import shutil
import tracemalloc

import numpy as np
import pytest

from mocofast.engine.metrics.report import read_run
from tests.engine.metrics.test_report import Page
from tests.support import cli


def run_with(trained, folder, **logs):
    folder.mkdir()
    shutil.copy(trained / "config.yaml", folder)
    for name, rows in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_a_long_run_is_summed_up_without_holding_its_rows(trained, tmp_path):
    losses, speeds = np.random.default_rng(0).uniform(1, 9, (2, 10_000)).tolist()
    rows = [{"step": n + 1, "loss": losses[n], "images_per_s": speeds[n]} for n in range(10_000)]
    folder = run_with(trained, tmp_path / "run", metrics=rows, warnings=rows)
    tracemalloc.start()
    run = read_run(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000  # The metrics alone would take four times as much.
    assert run.summary()["loss"] == losses[-1]
    assert run.summary()["images_per_s"] == np.median(speeds)
    assert len(run.warnings.rows) + run.warnings.left_out == 10_000
    steps, means = zip(*run.curves["loss"].points(), strict=True)
    assert 300 <= len(steps) <= 600 and steps[-1] == 10_000
    assert means == pytest.approx(
        [np.mean(window) for window in np.split(np.array(losses), steps[:-1])]
    )


def test_knn_before_and_after_are_shown_with_their_margins(trained, tmp_path):
    row = {"images": 2000, "change": None, "change_margin": None}
    knn = [
        row | {"step": 0, "top1": 51.6, "margin": 2.2},
        row | {"step": 50, "top1": 60.0, "margin": 2.0, "change": 8.4, "change_margin": 1.8},
        row | {"step": 99, "top1": 57.1, "margin": 2.1, "change": 5.5, "change_margin": 1.9},
    ]
    runs = run_with(trained, tmp_path / "a", knn=knn), run_with(trained, tmp_path / "b")
    measured, unmeasured = cli("report", *runs, "--out", tmp_path / "r.html")["runs"].values()
    assert {"51.6 ± 2.2", "57.1 ± 2.1", "+5.5 ± 1.9"} <= set(Page(tmp_path / "r.html").texts)
    assert (measured["knn_before"], measured["knn_after"]) == (51.6, 57.1)
    assert unmeasured["knn_before"] is unmeasured["knn_after"] is None
