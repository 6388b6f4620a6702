import json

import pytest

from mocofast.bench.run import pair_with_baselines
from mocofast.cli import main
from tests.support import cli


def write(file, times, component="step", iqr=1.0, **facts):
    rows = [
        {"component": component, "name": name, "ms": ms, "iqr_ms": iqr, "baseline": baseline}
        | facts
        for name, ms in times.items()
        for baseline in ("eager", "paper")
    ]
    file.parent.mkdir()
    file.write_text(json.dumps({"device": "a card", "commit": None, "date": "", "rows": rows}))
    return file.parent


def test_only_what_moved_beyond_both_spreads_is_marked(tmp_path, capsys):
    a = write(tmp_path / "a/bench.json", {"up": 10, "down": 10, "same": 10, "old": 1})
    b = write(tmp_path / "b/gpu-check.json", {"up": 12.5, "down": 5, "same": 11.9, "new": 1})
    rows = cli("bench", "compare", a, b)["rows"]
    assert {row["name"]: (row["moved"], row["speedup"]) for row in rows} == {
        "up": ("slower", 0.8),
        "down": ("faster", 2.0),
        "same": (None, 10 / 11.9),
        "old": ("only in A", None),
        "new": ("only in B", None),
    }
    assert main(["bench", "compare", str(a), str(b)]) == 0
    assert "2.00x      faster" in capsys.readouterr().out


def test_the_longest_case_fits_100_columns_in_plain_numbers(tmp_path, capsys):
    name = "resnet50, as a part of the optimizer"
    a = write(tmp_path / "a/bench.json", {name: 12345.6, "old": 0}, "momentum update", iqr=123.4)
    b = write(tmp_path / "b/bench.json", {name: 0.012344}, "momentum update", iqr=3e-5)
    assert main(["bench", "compare", str(a), str(b)]) == 0
    text = capsys.readouterr().out
    assert "12,346 (123)" in text and "0.01234 (0.00003)" in text and "None" not in text
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("content", [None, "", "[]", '{"rows": [{}]}'])
def test_a_folder_without_results_is_named(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "bench.json").write_text(content)
    assert main(["bench", "compare", str(tmp_path), str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ms", "iqr", "status"),
    [(13, 0.5, 1), (11, 0.1, 0), (13, 2, 0), (5, 0.1, 0)],
    ids=["slower", "within the share", "within the spread", "faster"],
)
def test_a_gate_fails_only_on_a_case_that_moved_below_it(tmp_path, capsys, ms, iqr, status):
    a = write(tmp_path / "a/bench.json", {"loss": 10, "old": 1}, iqr=iqr)
    b = write(tmp_path / "b/bench.json", {"loss": ms}, iqr=iqr)
    assert main(["bench", "compare", str(a), str(b), "--fail_below=0.9"]) == status
    assert capsys.readouterr().out.endswith("step: loss.\n" if status else "none.\n")


@pytest.mark.parametrize(("name", "share"), [("other", 0.9), ("loss", 90)])
def test_a_gate_that_could_not_judge_is_refused(tmp_path, name, share):
    a, b = (
        write(tmp_path / "a/bench.json", {"loss": 1}),
        write(tmp_path / "b/bench.json", {name: 9}),
    )
    assert main(["bench", "compare", str(a), str(b), f"--fail_below={share}"]) == 2


def test_one_slow_visit_widens_the_spread_and_leaves_the_median():
    case = {"component": "loss", "name": "a", "contender": "ours", "images": 0, "iqr_ms": 0}
    visits = [case | {"ms": ms, "seconds": [ms / 1000] * 3} for ms in (10, 20, 11)]
    (row,) = pair_with_baselines(visits)
    assert (row["ms"], row["iqr_ms"]) == pytest.approx((11, 10))


@pytest.mark.parametrize(
    ("ms", "flush_ms", "status"),
    [(16, 3.2, 0), (21, 3.2, 1), (13, 1.0, 1), (10, 1.0, 0)],
    ids=["the machine slowed", "and so did we", "it sped up and we slowed", "it accuses nobody"],
)
def test_a_change_in_the_machines_memory_is_not_held_against_a_build(
    tmp_path, ms, flush_ms, status
):
    a = write(tmp_path / "a/bench.json", {"sgd": 10}, iqr=0.1, flush_ms=2)
    b = write(tmp_path / "b/bench.json", {"sgd": ms}, iqr=0.1, flush_ms=flush_ms)
    assert main(["bench", "compare", str(a), str(b), "--fail_below=0.9"]) == status
