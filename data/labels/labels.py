"""Which of a dataset's fields is its class. It is inferred only if there is one candidate."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import takewhile
from shlex import quote
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FOLDER = "/"  # The field with the folders that an image lies in. An archive counts as one.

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
    values: list[str]
    codes: NDArray[Any]  # Each sample's place in `values`, or -1.


class Labels:
    """Gives the samples' numbers among the `classes`, or -1. `doubt` says why there are none."""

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
        """Those of samples from all over the dataset."""
        return self[np.linspace(0, len(self) - 1, min(len(self), _COMPARED_SAMPLES), dtype=int)]


def plain(name: str) -> str:
    """A column's name as it is compared: `File Name` and `file_name` are the same."""
    return re.sub(r"[\W_]", "", name.lower())


def field_named(wanted: str, names: Iterable[str]) -> str:
    """Return the name that `wanted` means, whatever its case and spacing, or else `wanted`."""
    alike = [name for name in names if name == wanted or plain(name) == plain(wanted) != ""]
    return alike[0] if len(alike) == 1 else wanted


def _as_it_looks(text: str) -> str:
    """Give one spelling to texts that look the same, such as those with a no-break space."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_ODD_SPACES))


def is_label_name(name: str) -> bool:
    return _LIKE_STATED.fullmatch(plain(name)) is not None


def may_be_label(name: str) -> bool:
    return _NO_LABELS.fullmatch(plain(name)) is None


def label_text(cell: object) -> str:
    """A blank or a NaN is no label. A blank among whole numbers makes pandas write `3.0` for 3."""
    if isinstance(cell, list):
        return "|".join(map(label_text, cell))
    text = _as_it_looks(str(cell)).strip() if isinstance(cell, str | int | float) else ""
    if text.endswith("0") and (whole := re.fullmatch(r"(-?\d+)[.,]0+", text)):
        return whole[1]
    return "" if text.lower() in _MISSING else text


def merged(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """Two rows on one image. A field on which they disagree holds several labels."""
    fields = {**first, **second}
    for name in (first.keys() & second.keys()) - {FOLDER}:
        # Two show that, however many rows there are.
        differs = first[name] and second[name] not in ("", first[name]) and "|" not in first[name]
        fields[name] = f"{first[name]}|{second[name]}" if differs else first[name] or second[name]
    return fields


def choose_labels(fields: Mapping[str, Field], samples: int, column: str, doubt: str) -> Labels:
    """`column` is the user's choice. `doubt` is any that the listing had."""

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
            f"Its images are divided into {', '.join(classes)}, which are splits and no classes. "
            "Did you mean only one of them?"
        )
    if names[0] in columns and (cell := _with_several_labels(classes)):
        return none(
            f"Cells of the field {names[0]!r} hold several labels, such as {cell!r}.",
            "Top-1 accuracy needs one for each image. Choose another with --label_column.",
        )
    return known[names[0]]


def group_fields(fields: Mapping[str, Field]) -> dict[str, Labels]:
    """All that may be `data.group_column`. `a/clip1` and `b/clip1` are two groups at level 2."""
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
    """Each level below the folders that all images share, from 1, and all of them as one name."""
    paths = [value.split("/")[:-1] for value in folders.values]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))
    if len(paths) == 1 and paths[0][:1] == ["."]:  # One class folder, as a validation set may have.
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
        if may_be_label(name) and len(labels.classes) < len(labels)  # No ids.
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
    # Two that group the images alike, such as a class's number and its name, are one.
    distinct: dict[bytes, str] = {}
    for name, labels in ranked.items():
        _, first, groups = np.unique(labels.spread(), return_index=True, return_inverse=True)
        distinct.setdefault(first[groups].tobytes(), name)
    names = list(distinct.values())
    return [*names, "folder"] if len(levels.keys() & names) > 1 else names


def _with_several_labels(classes: list[str]) -> str | None:
    """`a|b`, or some cells whose parts are all classes too. `tench, Tinca tinca` is one label."""
    known = set(classes)
    joined = [cell for cell in classes if {cell} != set(re.split("[,; ]+", cell)) <= known]
    barred = (cell for cell in classes if "|" in cell)
    return next(barred, next((cell for cell in joined if " " not in cell or joined[1:]), None))
