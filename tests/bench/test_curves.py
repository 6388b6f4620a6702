import pytest

from mocofast.bench.curves import draw_curves


def row(size, ms, baseline_ms, roofline_ms):
    case = {"component": "loss", "variant": "", "sweep": {"K": size}}
    ours = {"contender": "ours", "ms": ms, "iqr_ms": 0.2, "gb_per_s": 8 / ms}
    theirs = {"baseline": "eager", "baseline_ms": baseline_ms, "baseline_iqr_ms": 0.4}
    return case | ours | theirs | {"roofline_share": roofline_ms / ms}


def bars(axes):
    segments = (segment for each in axes.collections for segment in each.get_segments())
    return [float(value) for (size, low), (_, high) in segments for value in (size, low, high)]


def rings(axes):
    marked = (line for line in axes.lines if "beats the roofline" in line.get_label())
    return [tuple(point) for line in marked for point in line.get_xydata()]


def test_each_time_and_bandwidth_has_a_bar_of_its_spread():
    time, bandwidth, _ = draw_curves([row(10, 2, 4, roofline_ms=1)], "K", "").axes
    assert bars(time) == pytest.approx([10, 1.9, 2.1, 10, 3.8, 4.2])
    assert bars(bandwidth) == pytest.approx([10, 3.8, 4.2])
    assert rings(time) == rings(bandwidth) == []


def test_whatever_beats_the_roofline_is_ringed_and_explained():
    rows = [
        row(10, 1, 3, roofline_ms=2),
        row(20, 5, 3, roofline_ms=4),
        row(40, 9, 9, roofline_ms=8),
    ]
    time, bandwidth, _ = draw_curves(rows, "K", "").axes
    assert rings(time) == [(10, 1), (20, 3)] and rings(bandwidth) == [(10, 8)]
    assert any("cache" in text.get_text() for text in time.get_legend().get_texts())
