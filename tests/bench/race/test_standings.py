import pytest

from mocofast.bench.race.standings import Finish, curve, leads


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
