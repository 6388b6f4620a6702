"""The `predict` command's output: a CSV file with a saved classifier's class for each image."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import torch
from torch import nn

from mocofast.base.errors import UsageError
from mocofast.engine.evaluation.features import ImageSet

# This matches the start of a cell that a spreadsheet would run as a formula. A plain negative
# number is harmless, and does not match.
_FORMULA = re.compile(r"(?!-[\d.]+\Z)\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001


class Predictions(NamedTuple):
    images: int  # The number of images that were classified.
    per_class: dict[str, int]  # The number of images that were assigned to each class.
    unusable: list[dict[str, str]]  # The `path` and `reason` of each unusable file.


def write_predictions(
    classifier: nn.Module,
    classes: list[str],
    images: ImageSet,
    path_of: Callable[[int], str],
    file: BinaryIO,
) -> Predictions:
    """Classify each usable image, and write its path, class and probability as a CSV row.

    The rows are written batch by batch, in the dataset's order. Return a summary of them.
    """
    classifier.to(images.runtime.device).to(memory_format=torch.channels_last)
    # A file name that is not valid UTF-8 is written with escapes.
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    text.write("path,class,probability\n")
    rows, counts = (
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"),
        Counter[int](),
    )
    for logits, ids in images.batches(classifier, "predicting"):
        if len(odd := ids[~logits.isfinite().all(1)]):
            raise UsageError(
                f"The classifier's output for {path_of(int(odd[0]))} is not finite. Use "
                "--train.precision fp32, or train the classifier again with a lower learning rate."
            )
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
    """Return the cell with a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
