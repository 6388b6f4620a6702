import csv
import json
import sys

import pytest
from PIL import Image

from mocofast.base.marks import marked_as
from mocofast.cli import main
from tests.support import finish, start


@pytest.mark.slow
def test_a_sweep_gives_rows_a_table_and_curves_at_the_users_sizes(tmp_path):
    sweeps = "--sweep=K=100,3000", "--sweep=dtype=float32", "--sweep=N=8"
    job = "bench", "kernels", "--quick", "--select=ours or eager", *sweeps, f"--out={tmp_path}"
    finish(start(sys.executable, "-m", "mocofast", *job))
    small, large = rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["name"] for row in rows] == [f"N=8 K={k}, dtype=float32" for k in (100, 3000)]
    assert large["gb_per_s"] * large["ms"] == pytest.approx(3000 * 128 * 4 / 1e6)
    # The logits alone are N x K floats.
    assert small["baseline_extra_mb"] < 8 * 3000 * 4 / 1e6 < large["baseline_extra_mb"]
    assert {"forward_ms", "backward_ms", "baseline_backward_ms", "roofline_share"} <= large.keys()
    with (tmp_path / "bench.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [(r["K"], float(r["ms"])) for r in table] == [
        ("100", small["ms"]),
        ("3000", large["ms"]),
    ]
    assert marked_as(tmp_path / "bench.csv") == "timings"
    assert Image.open(tmp_path / "curves.png").format == "PNG"


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("Q=1", "one of: N, K"),
        ("K", "whole numbers"),
        ("K=0", "above 0"),
        ("K=1.5", "whole numbers"),
        ("dtype=int8", "bf16"),
        ("stage=5", "1, 2, 3, 4"),
    ],
)
def test_a_wrong_sweep_is_named(capsys, sweep, message):
    assert main(["bench", f"--sweep={sweep}"]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_size_that_the_suite_lacks_is_named():
    job = start(sys.executable, "-m", "mocofast", "bench", "shuffle", "--sweep=K=5")
    assert "takes --sweep K=5" in finish(job, status=2)[1]
