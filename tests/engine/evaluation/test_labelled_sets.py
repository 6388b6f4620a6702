"""Which images a protocol learns from: a fraction of the labels, and never the one it is asked."""

import shutil
import tarfile

import numpy as np
import pytest
import torch
from sklearn.model_selection import LeaveOneOut, cross_val_score

import mocofast
from mocofast.cli import main
from mocofast.engine.evaluation.splits import fraction_of_each_class, stratified_folds
from tests.data.writing import refusal
from tests.engine.evaluation.test_knn import labels_of, scikit_learn
from tests.engine.evaluation.test_probe import embedded
from tests.support import assert_same_tensors, cli

PROTOCOLS = [
    ("knn", {}),
    ("linear", {"epochs": 1}),
    ("linear", {"epochs": 2, "cached": True}),
    ("finetune", {"epochs": 1}),
]


def test_each_class_keeps_its_share_and_at_least_one_image():
    labels = labels_of([200, 40, 3, 1])[torch.randperm(244)]
    tenth, half = (fraction_of_each_class(labels, share, seed=0) for share in (0.1, 0.5))
    assert labels[tenth].bincount().tolist() == [20, 4, 1, 1] and torch.isin(tenth, half).all()
    assert not torch.equal(tenth, fraction_of_each_class(labels, 0.1, seed=1))
    folds = stratified_folds(labels, torch.arange(244), 5, seed=0)
    sizes = [folds[labels == label].bincount(minlength=5).sort().values for label in range(3)]
    assert torch.stack(sizes).tolist() == [[40] * 5, [8] * 5, [0, 0, 1, 1, 1]]


@pytest.mark.parametrize(("protocol", "options"), PROTOCOLS, ids=str)
def test_a_label_fraction_in_python_scores_as_the_command_on_a_list_of_those_images(
    untrained, images, val_images, tmp_path, protocol, options
):
    files = np.array(sorted(map(str, images.rglob("*.jpg"))))
    labels = np.unique([file.split("/")[-2] for file in files], return_inverse=True)[1]
    kept = files[fraction_of_each_class(torch.from_numpy(labels), 0.3, seed=2).numpy()]
    (tmp_path / "kept.txt").write_text("\n".join(kept))
    options = options | {"workers": 0, "seed": 2}
    flags = [
        f"--{name}" + ("" if value is True else f"={value}") for name, value in options.items()
    ]
    if protocol != "knn":
        options["out"], flags = tmp_path / "a.pt", [*flags, "--out", tmp_path / "b.pt"]

    ours = mocofast.evaluate(untrained, images, val_images, protocol, label_fraction=0.3, **options)
    sets = "--train", tmp_path / "kept.txt", "--val", val_images
    assert ours == cli("eval", protocol, untrained, *sets, *flags)
    setting = "k" if protocol == "knn" else "lr"
    assert ours.keys() == {"top1", "top5", "balanced", "images", "train_images", setting}
    assert ours["train_images"] == len(kept) == pytest.approx(30, abs=3)
    if protocol != "knn":
        assert_same_tensors(torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "b.pt"))


def test_knn_leaves_an_image_itself_out_in_whatever_form_it_comes(
    untrained, images, tmp_path, capsys
):
    features, labels = embedded(untrained, images, tmp_path)
    wanted = 100 * cross_val_score(scikit_learn(1), features, labels, cv=LeaveOneOut()).mean()
    assert wanted < 90
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for folder in images.iterdir():
            archive.add(folder, folder.name)
    for val in images, tmp_path / "images.tar":
        words = "eval", "knn", untrained, "--train", images, "--val", val, "--k=1", "--workers=1"
        assert main([*map(str, words)]) == 0
        text, errors = capsys.readouterr()
        assert f"top-1 {wanted:.2f}% on 100 images" in text and "k = 1" in text
        assert "100 of the 100 images" in errors


def test_a_classifier_does_not_learn_from_validation_images(
    untrained, images, val_images, tmp_path, capsys
):
    everything = shutil.copytree(images, tmp_path / "everything")
    for file in val_images.rglob("*.jpg"):
        shutil.copy(file, everything / file.parent.name / f"copy-{file.name}")
    options = "--val", val_images, "--epochs=1", "--workers=0"
    mixed, apart = (
        cli("eval", "linear", untrained, "--train", train, *options, "--out", tmp_path / name)
        for train, name in ((everything, "a.pt"), (images, "b.pt"))
    )
    assert mixed == apart and mixed["train_images"] == 100
    assert_same_tensors(torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "b.pt"))
    for protocol in "linear", "finetune":
        errors = refusal(capsys, "eval", protocol, untrained, "--train", val_images, *options)
        assert f"is also in {val_images}" in errors


@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "svm"},
        {"label_fraction": 0},
        {"label_fraction": 10},
        {"k": 0},
        {"protocol": "linear", "lr": 0},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(images, val_images, options):
    with pytest.raises(mocofast.UsageError, match=list(options)[-1]):
        mocofast.evaluate("unread.pt", images, val_images, **options)


@pytest.mark.parametrize("limits", [[4095], [0, 255, 4095]], ids=str)
def test_a_value_range_of_another_length_than_two_is_refused(untrained, images, val_images, limits):
    with pytest.raises(mocofast.UsageError, match="Give two numbers"):
        mocofast.evaluate(untrained, images, val_images, value_range=limits)
