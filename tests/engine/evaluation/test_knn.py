import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from torch.utils._python_dispatch import TorchDispatchMode

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation import knn
from mocofast.engine.evaluation.accuracy import Accuracy
from mocofast.engine.evaluation.related import Relations

ALONE = Ranks(torch.device("cpu"))


def scikit_learn(k):
    return KNeighborsClassifier(
        k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1)
    )


def unrelated(count):
    return Relations.of(np.arange(count), np.full(count, -1))


def labels_of(sizes):
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


def clusters(sizes, seed, noise=1.0):
    """Like pooled features, they have a large part in common. So far neighbours' votes count."""
    centres = torch.randn(len(sizes), 16, generator=torch.Generator().manual_seed(0))
    labels = labels_of(sizes)
    spread = torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(seed))
    return (8 + centres[labels] + noise * spread).double(), labels


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(knn, "_TRAINING_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(knn, "_QUERIES_AT_ONCE", 70)


def test_all_three_accuracies_agree_with_scikit_learn(small_chunks):
    features, labels = clusters([40, 70, 100] * 4, seed=1, noise=3)
    queries, truth = clusters([30, 0, 5] * 4, seed=2, noise=3)
    guesses = knn.knn_guesses(features, labels, queries, ALONE, k=200)
    oracle = scikit_learn(200).fit(features, labels)
    assert np.array_equal(guesses[:, 0], oracle.predict(queries))

    accuracy = Accuracy.of(guesses, truth, classes=12)
    top5 = top_k_accuracy_score(truth, oracle.predict_proba(queries), k=5, labels=range(12))
    with pytest.warns(UserWarning, match="classes not in y_true"):
        balanced = balanced_accuracy_score(truth, oracle.predict(queries))
    wanted = 100 * np.array([oracle.score(queries, truth), top5, balanced])
    assert accuracy[:3] == pytest.approx(wanted) and len({*accuracy[:3], 100}) == 4


def test_a_class_with_no_vote_is_not_among_the_best_five():
    features, labels = torch.eye(7)[[6, 6, 6, 1, 2, 3, 4, 5, 0]], labels_of([1] * 9).clamp(min=2)
    assert knn.knn_guesses(features, labels, features[:1], ALONE, k=3).tolist() == [[2, -1, -1]]


@pytest.mark.parametrize("sizes", [[5000] * 10, [732] + [1300] * 999, [1, 2] + [5000] * 10])
def test_large_datasets_keep_the_published_200_neighbours(sizes):
    assert knn.choose_k(labels_of(sizes)) == 200


@pytest.mark.parametrize("sizes", [[160, 40], [80, 80], [1] * 5, [3] * 8, [600, 10, 10]], ids=str)
def test_small_classes_are_not_outvoted(sizes):
    features, labels = clusters(sizes, seed=1, noise=0.5)
    queries, truth = clusters([20] * len(sizes), seed=2, noise=0.5)
    guesses = knn.knn_guesses(features, labels, queries, ALONE, knn.choose_k(labels))
    assert Accuracy.of(guesses, truth, len(sizes)).balanced > 95


def test_leave_one_out_agrees_with_scikit_learn(small_chunks):
    features, labels = clusters([40, 20, 14, 12, 1], seed=1, noise=2)
    oracle = scikit_learn(knn.choose_k(labels))
    wanted = cross_val_predict(oracle, features, labels, cv=LeaveOneOut()) == labels.numpy()
    assert (
        knn.leave_relatives_out(features, labels, unrelated(len(labels))).tolist()
        == wanted.tolist()
    )
    assert 0.5 < wanted.mean() < 0.95


def test_no_tensor_has_a_column_for_each_class():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features, labels = torch.randn(100, 8), 1000 * torch.arange(100)
    with Sizes():
        guesses = knn.knn_guesses(features, labels, features, ALONE, k=1)
        assert Accuracy.of(guesses, labels, classes=100_000).top1 == 100
    assert max(sizes) <= 100_000
