"""From an archive's files to its samples: one image each, with the label that lies beside it."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from mocofast.data.readers.kinds import is_annotation, is_image, suffix_of
from mocofast.data.readers.records import Ignored, Record, Span, folder_of
from mocofast.data.readers.tar import Entry
from mocofast.data.spill import sorted_on_disk

_LONGEST_LABEL = 4096
_SURVEYED_SAMPLES = 10_000
_MOST_FIELDS = 64  # Of one sample. More files with one key are numbered, as `cat.1.jpg` is.
_MAIN_WORDS = ("", "image", "img", "rgb", "color", "input", "photo")


class Member(NamedTuple):
    """An image, which has a `span`, or a WebDataset `.cls` file, which has only a `label`."""

    name: str
    archives: tuple[str, ...]  # That it lies in, the outermost first.
    span: Span | None
    label: str | None = None


class _Keyed(NamedTuple):
    """In WebDataset, a sample's files share their name up to its first dot. The rest is a field."""

    key: tuple[tuple[str, ...], str]
    is_image: bool  # So that a sample's label sorts before its images.
    position: int
    field: str
    member: Member


def wanted_name(entry: Entry, ignored: Ignored) -> str | None:
    """The tidy name of an image or a label. Any other file is counted."""
    name = os.path.normpath(entry.name).lstrip("/")
    if is_hidden_member(name):
        if is_image(name) and not os.path.basename(name).startswith("._"):  # macOS adds those.
            ignored.add("hidden images")
        return None
    if is_image(name) or name.endswith(".cls"):
        return name
    ignored.add(suffix_of(name))
    return None


def is_hidden_member(name: str) -> bool:
    return any(part.startswith(".") and part not in (".", "..") for part in name.split("/"))


def read_label(entry: Entry) -> str:
    return entry.open().read(_LONGEST_LABEL).decode("utf-8-sig", "replace").strip()


def samples(members: Iterable[Member], scratch: Path, ignored: Ignored) -> Iterator[Record]:
    """In the archive's order. A sample's files need not lie together, as `tar` may scatter them."""
    by_key = sorted_on_disk(map(_keyed, enumerate(members)), scratch)
    surveyed = list(islice(by_key, _SURVEYED_SAMPLES))
    side_fields = _side_fields(surveyed)
    chosen = _choose(chain(surveyed, by_key), side_fields, ignored)
    return (record for _, record in sorted_on_disk(chosen, scratch))


def _keyed(numbered: tuple[int, Member]) -> _Keyed:
    position, member = numbered
    folder = folder_of(member.name)
    stem, _, field = member.name[len(folder) :].partition(".")
    key = member.archives, folder + stem
    return _Keyed(key, member.span is not None, position, field.lower(), member)


def _groups(files: Iterable[_Keyed]) -> Iterator[Iterator[_Keyed]]:
    return (group for _, group in groupby(files, lambda file: file.key))


def _qualifier(field: str) -> str:
    """`mask`, for `mask.png`."""
    return field.rpartition(".")[0]


def _rank(field: str) -> tuple[bool, bool, bool, str]:
    """The lowest is a sample's own picture."""
    word = _qualifier(field)
    return is_annotation(word), word not in _MAIN_WORDS, not field.endswith(("jpg", "jpeg")), field


def _side_fields(files: list[_Keyed]) -> set[str]:
    """The image fields that most samples have beside a better one.

    Names such as `cat.1.jpg` and `st.paul.jpg` have dots too, but follow no such scheme.
    """
    beside_better, keys = Counter[str](), 0
    for group in _groups(file for file in files if file.is_image):
        keys += 1
        # A field is named by a word. Numbers and hashes tell pictures apart.
        fields = {f.field for f in group if re.fullmatch(r"([a-z_-]+\d?)?", _qualifier(f.field))}
        beside_better.update(sorted(fields, key=_rank)[1:])
    return {field for field, count in beside_better.items() if 2 * count > keys}


def _choose(
    files: Iterable[_Keyed], side_fields: set[str], ignored: Ignored
) -> Iterator[tuple[int, Record]]:
    for group in _groups(files):
        first_files = list(islice(group, _MOST_FIELDS))
        fields = [file.field for file in first_files if file.is_image]
        has_picture = not all(is_annotation(_qualifier(field)) for field in fields)
        label = None
        for _, is_picture, position, field, member in chain(first_files, group):
            if not is_picture:
                label = member.label or None
            elif field in side_fields or (has_picture and is_annotation(_qualifier(field))):
                ignored.add(f".{field} beside a sample's image")
            else:
                name, archives, span, _ = member
                path = "/".join([*archives[1:], name])
                yield position, Record(path, label, folder_of(name), archives[-1], span)
