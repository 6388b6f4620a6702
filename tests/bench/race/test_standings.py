import pytest

from mocofast.bench.race.report import chart
from mocofast.bench.race.standings import Finish, curve, describe, leads


def finish(recipe, minutes, knn, lr_scale=1, seed=0):
    return Finish(recipe, minutes, lr_scale, seed, epochs=1, minutes=minutes, knn=knn)


FAST = [finish("fast", 1, 50), finish("fast", 4, 60)]


def test_a_curve_has_the_best_rates_mean_over_its_seeds():
    runs = [finish("v3", 5, 58, 1, 0), finish("v3", 5, 50, 1, 1), finish("v3", 5, 55, 2)]
    (point,) = curve([*runs, finish("v3", 5, None, 4), *FAST], "v3", "knn")
    assert (point.lr_scale, point.seeds, point.accuracy) == (2, 1, 55)


@pytest.mark.parametrize(
    ("accuracy", "ratio", "bound"),
    [(55, 6, ""), (60, 3, ""), (45, 12, "at least"), (61, 3, "less than")],
)
def test_the_lead_is_against_the_better_rival(accuracy, ratio, bound):
    rivals = [finish("v2", 12, accuracy), finish("v3", 12, accuracy - 1)]
    (lead,) = leads(FAST + rivals, "fast", "knn")
    assert (lead.rival.recipe, lead.ratio, lead.bound) == ("v2", pytest.approx(ratio), bound)
    assert leads(FAST + rivals, "fast", "linear") == []


@pytest.mark.parametrize(
    ("accuracy", "is_tie"), [(49.5, True), (52.5, True), (47, False), (54, False)]
)
def test_a_lead_inside_the_margins_is_a_tie(accuracy, is_tie):
    runs = finish("fast", 1, 50), finish("fast", 4, 50.4), finish("v3", 3.8, accuracy)
    (lead,) = leads([run._replace(knn_margin=2) for run in runs], "fast", "knn")
    assert lead.tie == is_tie == ("times as fast" not in describe(lead, "fast"))


def test_seeds_that_disagree_widen_the_margin():
    rivals = [finish("v3", 4, 50, seed=0), finish("v3", 4, 62, seed=1)]
    assert leads(FAST + rivals, "fast", "knn")[0].tie


def test_the_chart_has_the_margins_and_the_untrained_network():
    runs = [run._replace(knn_margin=2) for run in FAST]
    axes = chart(runs, "knn", finish("untrained", 0, 35))
    (bars,) = axes.containers[0].lines[2]
    assert [segment[:, 1].tolist() for segment in bars.get_segments()] == [[48, 52], [58, 62]]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_label() == "untrained"] == [35]
