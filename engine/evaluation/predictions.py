"""`predict`: a saved classifier's class for each image, written to a CSV file batch by batch."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import torch
from torch import nn

from mocofast.engine.evaluation.features import ImageSet

# A spreadsheet would run a cell that starts so as a formula. A plain negative number is harmless.
_FORMULA = re.compile(r"(?!-[\d.]+\Z)\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001


class Predictions(NamedTuple):
    images: int
    per_class: dict[str, int]  # How many images each class was given.
    unusable: list[dict[str, str]]  # Each one's `path` and `reason`.


def write_predictions(
    classifier: nn.Module,
    classes: list[str],
    images: ImageSet,
    path_of: Callable[[int], str],
    file: BinaryIO,
) -> Predictions:
    """Write one row for each usable image, in the dataset's order."""
    classifier.to(images.runtime.device).to(memory_format=torch.channels_last)
    # A file name that is no valid UTF-8 is written with escapes.
    text = codecs.getwriter("utf-8")(file, errors="backslashreplace")
    text.write("path,class,probability\n")
    rows, counts = (
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"),
        Counter[int](),
    )
    for logits, ids in images.batches(classifier, "predicting"):
        probabilities, best = logits.float().softmax(1).max(1)
        counts.update(best.tolist())
        rows.writerows(
            (_as_text(path_of(sample)), _as_text(classes[number]), round(probability, 6))
            for sample, number, probability in zip(
                ids.tolist(), best.tolist(), probabilities.tolist(), strict=True
            )
        )
    per_class = {name: counts[number] for number, name in enumerate(classes)}
    return Predictions(counts.total(), per_class, [each.as_row() for each in images.unusable])


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
