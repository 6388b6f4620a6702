"""A dataset from Python is scored by the labels that it returns, matched by their names."""

import shutil

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import mocofast
from tests.support import tiny


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Any network scores 100% on these. `val` lacks the first class, and `rest` has only that."""
    folder, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for part, channels in ("train", [0, 1, 2]), ("val", [1, 2]), ("rest", [0]):
        for channel in channels:
            (folder / part / "abc"[channel]).mkdir(parents=True)
            for number in range(6):
                pixels = rng.integers(0, 40, (16, 16, 3), dtype=np.uint8)
                pixels[..., channel] += 200
                Image.fromarray(pixels).save(folder / part / "abc"[channel] / f"{number}.png")
    return folder


def hugging_face(folder):
    datasets, source = pytest.importorskip("datasets"), ImageFolder(folder)
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=source.classes[::-1])}
    columns = {
        "image": [path for path, _ in source.samples],
        "label": [1 - n for n in source.targets],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


VALIDATION_SETS = {
    "ImageFolder": ImageFolder,
    "folder": str,
    "Subset": lambda val: Subset(ImageFolder(val), [11, 0, 7]),
    "ConcatDataset": lambda val: ConcatDataset(
        [ImageFolder(val), ImageFolder(val.parent / "rest")]
    ),
    "Hugging Face": hugging_face,
    "renumbered": lambda val: ImageFolder(val, target_transform=lambda number: number + 1),
    "labels in arrays": lambda val: [(image, np.array([n + 1])) for image, n in ImageFolder(val)],
    "labels as text": lambda val: [(image, "bc"[n]) for image, n in ImageFolder(val)],
}


@pytest.mark.parametrize("kind", VALIDATION_SETS)
def test_validation_may_lack_a_class(untrained, colours, kind):
    train, val = ImageFolder(colours / "train"), VALIDATION_SETS[kind](colours / "val")
    assert mocofast.evaluate(untrained, train, val, workers=0)["top1"] == 100


def test_other_names_are_not_matched_by_their_numbers(untrained, colours, tmp_path):
    shutil.copytree(colours / "val/b", tmp_path / "val/z")
    with pytest.raises(mocofast.UsageError, match=r"lacks: \['z'\]"):
        mocofast.evaluate(untrained, ImageFolder(colours / "train"), ImageFolder(tmp_path / "val"))


def test_stale_targets_do_not_stand_in_for_the_labels(untrained, colours):
    train = ImageFolder(colours / "train")
    train.targets = [number % 3 for number in range(len(train))]
    assert mocofast.evaluate(untrained, train, ImageFolder(colours / "train"))["top1"] == 100


@pytest.mark.parametrize(
    ("label_of", "cause"),
    [(lambda n: np.eye(3)[n], "of the type ndarray"), (lambda n: [0, 1, {}][n], "the type dict")],
)
def test_an_unreadable_label_is_an_error_in_evaluation_and_a_note_in_pretraining(
    untrained, colours, tmp_path, capsys, label_of, cause
):
    dataset = ImageFolder(colours / "train", target_transform=label_of)
    with pytest.raises(mocofast.UsageError, match=cause):
        mocofast.evaluate(untrained, dataset, dataset, workers=0)
    mocofast.pretrain(tiny("", tmp_path / "run", {"train.stop_at_step": 1}), dataset=dataset)
    assert any(
        line.startswith("note:") and cause in line for line in capsys.readouterr().err.split("\n")
    )
