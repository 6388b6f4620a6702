"""Choosing which of a dataset's fields (table columns, folder levels) holds the class labels.

Unless the user names a field, it is inferred only when there is exactly one candidate.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import takewhile
from shlex import quote
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The name of the field that holds an image's folder path. An archive counts as a folder.
FOLDER = "/"

_STATED = ("label", "class", "category", "target", "cls")
_LIKE_STATED = re.compile(rf"y|.*({'|'.join(_STATED)})(s|es|id|idx|index|name)?")
_NO_LABELS = re.compile(
    r"|unnamed\d*|(image|img|file|row)?(id|idx|index|name|path|url|size)|.*(width|height)|n|no|key"
    r"|w|h|split|set|subset|fold|caption|text|description|notes?|comments?|date|time|timestamp"
    r"|license|source|md5|sha1|sha256|hash|weight|score"
)
SPLIT_NAMES = "train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev|eval"
_SPLIT = re.compile(rf"({SPLIT_NAMES})[\W_]*(set|images|data)?\d*")
_MISSING = ("nan", "n/a", "#n/a", "null")
# No-break and narrow spaces become plain ones. Zero-width spaces and byte order marks are dropped.
_ODD_SPACES = str.maketrans("\u00a0\u2007\u2009\u202f", "    ", "\u200b\ufeff")
_COMPARED_SAMPLES, _SHOWN = 100_000, 5


class Field(NamedTuple):
    """One column of per-image text, stored as its distinct values and a code for each sample."""

    values: list[str]
    codes: NDArray[Any]  # Each sample's index in `values`, or -1 if it has no value.


class Labels:
    """A dataset's class labels. `labels[samples]` gives indices into `classes`, or -1 for none.

    `origin` says where the labels came from. `doubt` holds the lines of a message that explains why
    labels are missing, if there is a problem.
    """

    def __init__(self, field: Field, origin: str = "", doubt: Iterable[str] = ()) -> None:
        values = list(map(_as_it_looks, field.values))
        self.classes, self.origin, self.doubt = sorted(set(values) - {""}), origin, list(doubt)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self._numbers = np.array([*(numbers.get(value, -1) for value in values), -1])
        self._codes = field.codes

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, samples: Any) -> NDArray[np.int64]:
        numbers: NDArray[np.int64] = self._numbers[self._codes[samples]]
        return numbers

    def name(self, sample: int) -> str:
        return self.classes[self[sample]] if self[sample] >= 0 else ""

    def describe(self) -> str:
        names = ", ".join(self.classes[:_SHOWN]) + (", ..." if len(self.classes) > _SHOWN else "")
        return f"{len(self.classes):,} from {self.origin}: {names}" if self.classes else "none"

    def spread(self) -> NDArray[np.int64]:
        """Return the class numbers of up to 100,000 samples, evenly spaced over the dataset."""
        return self[np.linspace(0, len(self) - 1, min(len(self), _COMPARED_SAMPLES), dtype=int)]


def plain(name: str) -> str:
    """Normalise a column's name for comparison, so that `File Name` and `file_name` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


def field_named(wanted: str, names: Iterable[str]) -> str:
    """Return the one of `names` that matches `wanted`, ignoring case, spaces and punctuation.

    If none or several match, return `wanted` unchanged.
    """
    alike = [name for name in names if name == wanted or plain(name) == plain(wanted) != ""]
    return alike[0] if len(alike) == 1 else wanted


def _as_it_looks(text: str) -> str:
    """Normalise Unicode text so that strings that look the same are equal.

    For example, a no-break space becomes a plain space.
    """
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_ODD_SPACES))


def is_label_name(name: str) -> bool:
    return _LIKE_STATED.fullmatch(plain(name)) is not None


def may_be_label(name: str) -> bool:
    return _NO_LABELS.fullmatch(plain(name)) is None


def label_text(cell: object) -> str:
    """Convert a table's cell to a label string, which is empty for a blank, NaN or null.

    `3.0` becomes `3`, because pandas writes integers as floats in a column that has a blank. The
    items of a list are joined with `|`.
    """
    if isinstance(cell, list):
        return "|".join(map(label_text, cell))
    text = _as_it_looks(str(cell)).strip() if isinstance(cell, str | int | float) else ""
    if text.endswith("0") and (whole := re.fullmatch(r"(-?\d+)[.,]0+", text)):
        return whole[1]
    return "" if text.lower() in _MISSING else text


def merged(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """Merge the fields of two rows that describe the same image.

    Where the rows disagree, the field becomes `a|b`, which marks it as holding several labels.
    """
    fields = {**first, **second}
    for name in (first.keys() & second.keys()) - {FOLDER}:
        # Two joined values are enough to show a conflict, so no further ones are added.
        differs = first[name] and second[name] not in ("", first[name]) and "|" not in first[name]
        fields[name] = f"{first[name]}|{second[name]}" if differs else first[name] or second[name]
    return fields


def choose_labels(fields: Mapping[str, Field], samples: int, column: str, doubt: str) -> Labels:
    """Choose the field that holds the class, and return its labels.

    `column` is the field that the user named, or empty to infer one. `doubt` describes any problem
    that listing the dataset had with labels, and stops the inference. If no field can be chosen,
    the result has no classes, and its own `doubt` explains any problem.
    """

    def none(*lines: str) -> Labels:
        return Labels(Field([], np.broadcast_to(-1, samples)), doubt=filter(None, lines))

    columns = {n: Labels(field, f"the field {n!r}") for n, field in fields.items() if n != FOLDER}
    levels = _levels(fields[FOLDER]) if FOLDER in fields else {}
    known = levels | columns
    column = field_named(column, known)
    if column and column not in known:
        return none(f"There is no label column {column!r}. There are:", *_listed(known))
    names = [column] if column else [] if doubt else _candidates(columns, levels)
    if len(names) > 1:
        heading = "Several things may be the class. Name one:"
        return none(heading, *_listed({name: known[name] for name in names}))
    if not names:
        return none(doubt)
    classes = known[names[0]].classes
    if not column and len(classes) > 1 and all(_SPLIT.fullmatch(name.lower()) for name in classes):
        return none(
            f"Its images are divided into {', '.join(classes)}, which are splits, not classes. "
            "Did you mean only one of them?"
        )
    if names[0] in columns and (cell := _with_several_labels(classes)):
        return none(
            f"Cells of the field {names[0]!r} hold several labels, such as {cell!r}.",
            "Top-1 accuracy needs one for each image. Choose another with --label_column.",
        )
    return known[names[0]]


def group_fields(fields: Mapping[str, Field]) -> dict[str, Labels]:
    """Return, by name, every field and folder level that `data.group_column` may select.

    A level's values include the parent folders, so at level 2, `a/clip1` and `b/clip1` are two
    different groups of related images.
    """
    levels = _levels(fields[FOLDER], with_parents=True) if FOLDER in fields else {}
    levels |= {"folder": levels["1"]} if levels.keys() == {"1"} else {}
    return levels | {
        n: Labels(field, f"the field {n!r}") for n, field in fields.items() if n != FOLDER
    }


def _listed(candidates: Mapping[str, Labels]) -> list[str]:
    return [
        f"  --label_column {quote(name)}: {labels.describe()}"
        for name, labels in candidates.items()
    ]


def _levels(folders: Field, with_parents: bool = False) -> dict[str, Labels]:
    """Return candidate labels from the images' folders, one set for each level of nesting.

    The keys are "1", "2" and so on, counted below the folders that all images share. With several
    levels, "folder" has the whole path below those. With `with_parents`, each level's names include
    the levels above it.
    """
    paths = [value.split("/")[:-1] for value in folders.values]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))
    # All images are in one class folder, as may happen in a validation set.
    if len(paths) == 1 and paths[0][:1] == ["."]:
        shared = 1
    depth = max(map(len, paths)) - shared
    levels = {}
    for level in range(1, depth + 1):
        start, end = shared if with_parents else shared + level - 1, shared + level
        names = [
            "/".join(path[start:end]) if "".join(path[end - 1 : end]) else "" for path in paths
        ]
        levels[str(level)] = Labels(Field(names, folders.codes), f"level {level} of the folders")
    if depth > 1:
        names = ["/".join(filter(None, path[shared:])) for path in paths]
        levels["folder"] = Labels(Field(names, folders.codes), "the whole folder")
    return levels


def _candidates(columns: Mapping[str, Labels], levels: Mapping[str, Labels]) -> list[str]:
    others = {
        name: labels
        for name, labels in columns.items()
        # A field with a different value for every image is an ID, and not a class.
        if may_be_label(name) and len(labels.classes) < len(labels)
    }
    guesses = {
        name: labels
        for name, labels in {**others, **levels}.items()
        if name != "folder" and len(labels.classes) > 1 and np.mean(labels.spread() >= 0) > 0.5
    }
    ranked = (
        {name: labels for name, labels in columns.items() if plain(name) in _STATED}
        or {name: labels for name, labels in columns.items() if is_label_name(name)}
        or guesses
        or {name: labels for name, labels in levels.items() if name == "1" and labels.classes}
    )
    # Two candidates that partition the images alike, such as a class's number and its name, count
    # as one.
    distinct: dict[bytes, str] = {}
    for name, labels in ranked.items():
        _, first, groups = np.unique(labels.spread(), return_index=True, return_inverse=True)
        distinct.setdefault(first[groups].tobytes(), name)
    names = list(distinct.values())
    return [*names, "folder"] if len(levels.keys() & names) > 1 else names


def _with_several_labels(classes: list[str]) -> str | None:
    """Return a class name that seems to hold several labels, or None if there is none.

    Such a name contains `|`, or splits at commas, semicolons or spaces into parts that are all
    classes too. So `tench, Tinca tinca` is one label. A split name with a space in it counts only
    if other names split as well.
    """
    known = set(classes)
    joined = [cell for cell in classes if {cell} != set(re.split("[,; ]+", cell)) <= known]
    barred = (cell for cell in classes if "|" in cell)
    return next(barred, next((cell for cell in joined if " " not in cell or joined[1:]), None))
