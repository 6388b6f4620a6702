"""Tensors that grow in scratch files, and a file for `torch.load` that is filled from them."""

import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mocofast.files import atomic_write

_VALUES_AT_ONCE = 1 << 20
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the two fields that follow it.


class Column:
    def __init__(self, file: Path, dtype: DTypeLike) -> None:
        self.file, self.dtype = file, np.dtype(dtype)
        self._stream = file.open("wb")
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, values: ArrayLike) -> None:
        array = np.asarray(values, self.dtype)
        self._stream.write(array.tobytes())
        self._length += array.size

    def close(self) -> None:
        self._stream.close()

    def chunks(self) -> Iterator[NDArray[Any]]:
        self.close()
        with self.file.open("rb") as stream:
            while len(chunk := np.fromfile(stream, self.dtype, _VALUES_AT_ONCE)):
                yield chunk

    def mapped(self) -> torch.Tensor:
        """It takes memory only where it is read."""
        self.close()
        dtype = getattr(torch, self.dtype.name)
        return torch.from_file(str(self.file), shared=True, size=len(self), dtype=dtype)


def save_columns(plain: Mapping[str, Any], columns: Mapping[str, Column], file: Path) -> None:
    """As `torch.save` of both, which would bring every tensor into memory. `plain` has none."""
    tensors = {name: column.mapped() for name, column in columns.items()}
    with atomic_write(file) as stream:
        with torch.serialization.skip_data():  # It leaves a hole for each tensor.
            torch.save({**plain, **tensors}, stream)
        stream.flush()
        for column, offset in zip(columns.values(), _holes(stream.name), strict=True):
            stream.seek(offset)
            with column.file.open("rb") as values:
                shutil.copyfileobj(values, stream)


def _holes(file: str) -> list[int]:
    """Where each tensor's values start. torch stores them as `data/0` and so on, in order."""
    offsets = []
    with open(file, "rb") as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if Path(member.filename).parent.name == "data":
                stream.seek(member.header_offset)
                lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
                offsets.append(stream.tell() + sum(lengths))
    return offsets
