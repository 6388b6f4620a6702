"""The memory-mapped file of a teacher's features, with one record for each image of a dataset.

Each record has a checksum of its own. So a kill or a power cut loses only the records that were
being written, and nothing else needs to track how far the file has been filled.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocofast.base.errors import TrainingError
from mocofast.base.files import atomic_copy, atomic_write, link_first, naming_a_full_disk
from mocofast.data.randomness import Ints

Records = NDArray[np.void]


def record_type(width: int) -> np.dtype[Any]:
    """Return the NumPy dtype of one image's record, which holds `width` teacher features.

    Its other fields are the record's own `checksum`, the `seconds` that it took to compute, the
    `stamp` of the image's file, and a checksum of the `pixels` that the teacher saw, or 0 if it saw
    none.
    """
    fields = [("checksum", "<u4"), ("seconds", "<f4"), ("stamp", "<i8"), ("pixels", "<i8")]
    return np.dtype([*fields, ("features", "<f4", (width,))])


@contextmanager
def explaining_write_errors() -> Iterator[None]:
    """Turn an `OSError` from the block into a `TrainingError` that names the remedy."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write the teacher's features to {error.filename}: {error.strerror}. Make "
            "room, or name another folder as model.teacher_cache. The same command continues."
        ) from error


class TargetFile:
    """A `.npy` file of a teacher's features, with one record for each image of a dataset.

    One extra record at the end holds the teacher's output for a fixed input.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records = np.load(path, mmap_mode="r", allow_pickle=False)

    @classmethod
    def find(cls, path: Path, images: int, width: int) -> "TargetFile | None":
        """Open the file at `path`. Return None if it is missing, truncated or of another shape."""
        with suppress(FileNotFoundError, ValueError, EOFError):
            found = cls(path)
            if (found._records.shape, found._records.dtype) == ((images + 1,), record_type(width)):
                return found
        return None

    @classmethod
    def create(cls, path: Path, images: int, fixed_output: NDArray[np.float32]) -> "TargetFile":
        """Create a file with an empty record for each image, followed by `fixed_output`.

        All of its disk space is reserved at once, so that a full disk is noticed before the teacher
        runs.
        """
        last = np.zeros(1, record_type(len(fixed_output)))
        last["features"] = fixed_output
        header = {"descr": last.dtype.descr, "fortran_order": False, "shape": (images + 1,)}
        with atomic_write(path) as file:
            np.lib.format.write_array_header_1_0(file, header)
            os.posix_fallocate(file.fileno(), file.tell(), (images + 1) * last.itemsize)
            file.seek(images * last.itemsize, os.SEEK_CUR)
            file.write(last.tobytes())
        return cls(path)

    @property
    def fixed_output(self) -> NDArray[np.float32]:
        return np.array(self._records["features"][-1])

    @property
    def seconds(self) -> float:
        """The total time that computing the file's features took, including image loading."""
        return float(self._records["seconds"].sum(dtype=np.float64))

    def count_filled(self, ids: Ints | None = None) -> int:
        """Return how many images have stored features, among `ids` or by default among all."""
        return int(np.count_nonzero(self._records["pixels"][slice(None) if ids is None else ids]))

    def features(self, ids: Ints) -> NDArray[np.float32]:
        return np.asarray(self._records["features"][ids])

    def read(self, ids: Ints) -> Records:
        """Return copies of the images' records. An unwritten or damaged record is all zeros."""
        records: Records = np.asarray(self._records[ids])
        records[records["checksum"] != _checksums(records)] = 0
        return records

    def write(self, ids: Ints, records: Records) -> None:
        """Write the records of the images `ids`, which must be in ascending order.

        If the file has other hard links, it is copied first, so that the runs that share it are not
        affected.
        """
        if self.path.stat().st_nlink > 1:
            atomic_copy(self.path, self.path)
            self._records = TargetFile(self.path)._records
        records["checksum"] = _checksums(records)
        starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
        # A write through the memory map would end the process with SIGBUS on a full disk.
        with naming_a_full_disk(self.path), self.path.open("r+b") as file:
            for first, run in zip(ids[starts], np.split(records, starts[1:]), strict=True):
                file.seek(self._records.offset + int(first) * records.itemsize)
                file.write(run.tobytes())

    @explaining_write_errors()
    def share_as(self, path: Path) -> None:
        """Hard-link this file at `path` for a run to keep, or copy it if it cannot be linked."""
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
        if not link_first([self.path], path):
            atomic_copy(self.path, path)


def _checksums(records: Records) -> NDArray[np.uint32]:
    """Return a checksum of each record: a weighted sum of all its other 32-bit words.

    The sum is increased by 1, so that an unwritten record of zeros is not valid.
    """
    words = records.view(np.uint32).reshape(len(records), records.itemsize // 4)[:, 1:]
    weights = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint32) * np.uint32(0x9E3779B1)
    sums: NDArray[np.uint32] = words @ weights + np.uint32(1)
    return sums
