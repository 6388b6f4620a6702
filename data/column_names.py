"""Which of a table's columns holds the images, and which their labels."""

import re
from collections.abc import Sequence

from mocofast.errors import UsageError

_PATHS = re.compile(r"(image|img|file|rel|relative|full)*(path|name|file|image|img|id)s?")
_LABELS = ("label", "class", "category", "target")
_OTHER_LABELS = re.compile(rf"y|.*({'|'.join(_LABELS)})(s|es|id|idx|index|name)?")
_NO_LABELS = re.compile(
    r"|unnamed\d*|(image|img|file|row)?(id|idx|index|name|path|url|width|height|size)|n|no|key"
    r"|w|h|split|set|subset|fold|caption|text|description|notes?|comments?|date|time|timestamp"
    r"|license|source|md5|sha1|sha256|hash|weight|score"
)
_MISSING = ("nan", "n/a", "#n/a", "null")


def plain(name: str) -> str:
    """A column's name as it is compared: `File Name` and `file_name` are the same."""
    return re.sub(r"[\W_]", "", name.lower())


def is_path_name(name: str) -> bool:
    return _PATHS.fullmatch(plain(name)) is not None


def is_label_name(name: str) -> bool:
    return _OTHER_LABELS.fullmatch(plain(name)) is not None


def _may_be_label(name: str) -> bool:
    return _NO_LABELS.fullmatch(plain(name)) is None


def label_column(names: Sequence[str], source: object, remedy: str) -> str | None:
    """Among the columns that could hold labels: the one so named, or else the only one."""
    candidates = (
        [name for name in names if plain(name) in _LABELS]
        or [name for name in names if is_label_name(name)]
        or [name for name in names if _may_be_label(name)]
    )
    if len(candidates) > 1:
        raise ambiguous("label", candidates, source, remedy)
    return candidates[0] if candidates else None


def ambiguous(role: str, names: Sequence[str], source: object, remedy: str) -> UsageError:
    listed = ", ".join(map(repr, names))
    return UsageError(f"The {role} column of {source} is ambiguous: it may be {listed}. {remedy}")


def label_text(cell: object) -> str:
    """A blank or a NaN is no label. A blank among whole numbers makes pandas write `3.0` for 3."""
    text = "" if cell is None else str(cell).strip()
    if text.endswith("0") and (whole := re.fullmatch(r"(-?\d+)[.,]0+", text)):
        return whole[1]
    return "" if text.lower() in _MISSING else text
