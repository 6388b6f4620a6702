"""Each record's class, found in one pass and in memory that grows only with the classes."""

import re
from typing import NamedTuple

from mocofast.data.readers.kinds import stem_of
from mocofast.data.readers.records import Record, first_folder, folder_of

MOST_CLASSES = 1_000_000

# `00012`, `train-00012`, `shard12` or `part-3-of-8`: one of a series, and no class.
_SERIAL_NAME = re.compile(
    r"(?!class|label)(.*[-_. ]|shard|part|chunk|batch|data|train|val|test|images?|archive)?\d+",
    re.IGNORECASE,
)


class _Clue(NamedTuple):
    stated: str | None
    folder: str
    archive: str


class Labeller:
    """The class is the first of these that the dataset has at all:

    1. the label that its source states;
    2. the first level below the folder that all names share;
    3. the same for the archives' paths, as if each archive were a folder.

    That is known only at the end, so `number` gives provisional numbers, and `names` their classes.
    """

    def __init__(self) -> None:
        self._numbers: dict[tuple[str | None, str, str], int] = {}
        self._shared: str | None = None

    @property
    def has_too_many(self) -> bool:
        return len(self._numbers) > MOST_CLASSES

    def number(self, record: Record) -> int:
        if record.label is not None:
            clue: tuple[str | None, str, str] = record.label, "", ""
        else:
            folder = record.folder
            if self._shared is None:
                self._shared = folder
            elif not folder.startswith(self._shared):
                self._shared = _shared_folder([folder, self._shared])
            # The shared folder can only get shorter, so nothing below its next level will matter.
            end = folder.find("/", len(self._shared)) + 1
            clue = (None, folder[:end], "") if end else (None, folder, record.archive)
        number = self._numbers.get(clue)
        if number is None:
            if self.has_too_many:
                return 0
            number = self._numbers[clue] = len(self._numbers)
        return number

    def names(self) -> list[str]:
        """The class of each provisional number. It is empty for none."""
        clues = [_Clue(*clue) for clue in self._numbers]
        if self.has_too_many:
            return [""] * len(clues)
        if any(clue.stated is not None for clue in clues):
            return [clue.stated or "" for clue in clues]
        by_folder = _below_shared([clue.folder for clue in clues])
        if any(by_folder):
            return by_folder
        return _below_shared([_as_folder(clue.archive) for clue in clues])


def _shared_folder(folders: list[str]) -> str:
    shared = folders[0] if folders else ""
    for folder in folders:
        while not folder.startswith(shared):
            shared = folder_of(shared[:-1])
    return shared


def _below_shared(folders: list[str]) -> list[str]:
    shared = _shared_folder(folders)
    return [first_folder(folder[len(shared) :]) for folder in folders]


def _as_folder(archive: str) -> str:
    folder = folder_of(archive)
    stem = stem_of(archive[len(folder) :])
    return folder if not stem or _SERIAL_NAME.fullmatch(stem) else f"{folder}{stem}/"
