"""Replacing images that cannot be read or decoded, and stopping a run that meets too many."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple, TypeVar

import numpy as np

from mocofast.base.errors import UsageError
from mocofast.data.images.errors import UnusableImage
from mocofast.data.randomness import Purpose, hash64
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source

T = TypeVar("T")

_FEWEST_TO_STOP = 10
_ATTEMPTS = 200


class Unusable(NamedTuple):
    sample: int
    path: str
    reason: str

    def as_row(self) -> dict[str, str]:
        return {"path": self.path, "reason": self.reason}


def is_too_many(unusable: int, total: int, max_share: float) -> bool:
    return unusable >= _FEWEST_TO_STOP and unusable > max_share * total


def is_mostly_unusable(unusable: int, read: int, max_share: float) -> bool:
    """Return whether so many of the `read` sampled files are unusable that the dataset is refused.

    A sample is small, so it must leave no doubt: either all of it is unusable, or at least ten
    files are, and they exceed both half of it and `max_share`.
    """
    return unusable == read or is_too_many(unusable, read, max(0.5, max_share))


def load_all(
    source: Source, plan: Plan, load: Callable[[int, bytes], T], found: list[Unusable]
) -> Iterator[T]:
    """Read each of the plan's images, and yield `load(row, file_bytes)` for it.

    `row` is the image's position in the plan. An unusable image is recorded in `found`, and `load`
    gets the file of a replacement instead.
    """
    rows = range(len(plan.ids))
    return load_rows(source, plan, rows, lambda row, _, data: load(row, data), found)


def load_rows(
    source: Source,
    plan: Plan,
    rows: Sequence[int],
    load: Callable[[int, int, bytes], T],
    found: list[Unusable],
) -> Iterator[T]:
    """Read the images at these `rows` of the plan, and yield `load(row, sample, file_bytes)`.

    An unusable image is recorded in `found`, and `load` gets the sample number and the file of a
    replacement instead.
    """
    ids = plan.ids[list(rows)].tolist()

    def load_row(row: int, planned: int, content: bytes | UnusableImage, sample: int) -> T:
        data = content if sample == planned else next(source.read_all([sample]))
        if isinstance(data, UnusableImage):
            raise data
        return load(row, sample, data)

    for row, planned, content in zip(rows, ids, source.read_all(ids, plan.runs), strict=True):
        # With groups of related images, rows 2i and 2i + 1 are the views of one positive pair.
        partner = None if plan.group_ids is None else int(plan.ids[row ^ 1])
        load_sample = partial(load_row, row, planned, content)
        yield load_or_replace(source, planned, load_sample, found, partner)


def load_or_replace(
    source: Source,
    sample: int,
    load: Callable[[int], T],
    found: list[Unusable],
    partner: int | None = None,
) -> T:
    """Return `load(sample)`, or load a replacement if the sample is unusable.

    The replacement is the same in every run, and each unusable file is appended to `found`.
    `partner` is the other image of the sample's positive pair. An unrelated replacement would be a
    false positive for it, so the partner itself is tried first. If that is unusable too, both get
    the same replacement.
    """
    pair = [sample] if partner is None or partner == sample else [sample, partner]
    draws = (hash64(Purpose.REPLACEMENT, min(pair), attempt)[0] for attempt in count())
    stand_ins = (int(draw % np.uint64(len(source))) for draw in draws)
    for candidate in islice(chain(pair, stand_ins), _ATTEMPTS):
        try:
            return load(candidate)
        except UnusableImage as error:
            found.append(Unusable(candidate, source.path(candidate), str(error)))
    raise UsageError(
        f"{_ATTEMPTS} files in a row were unusable, such as {found[-1].path} ({found[-1].reason}). "
        f"Check that the storage is mounted. {source.how_to_list_unusable}"
    )


class UnusableTally:
    """A record of the distinct unusable files met so far, which can stop a run at too many."""

    def __init__(self, source: Source, max_share: float) -> None:
        self._source, self._max_share = source, max_share
        self._seen: dict[int, Unusable] = {}

    def unseen(self, found: Iterable[Unusable]) -> list[Unusable]:
        return list({each.sample: each for each in found if each.sample not in self._seen}.values())

    def add(self, found: Iterable[Unusable]) -> list[Unusable]:
        """Record these unusable files, and return those that had not been recorded before."""
        new = self.unseen(found)
        self._seen |= {each.sample: each for each in new}
        return new

    def refuse_too_many(self) -> None:
        seen, total = len(self._seen), len(self._source)
        if is_too_many(seen, total, self._max_share):
            example = next(iter(self._seen.values()))
            raise UsageError(
                f"{seen} of {total} files are unusable so far, more than data.max_unusable "
                f"({self._max_share:.1%}) allows; one is {example.path} ({example.reason}). "
                f"Repair them or raise the limit. {self._source.how_to_list_unusable}"
            )
