"""The rows of a parquet or Arrow file that has a column of images, as Hugging Face writes them."""

import json
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from mocofast.data.column_names import (
    ambiguous,
    is_label_name,
    label_column,
    label_text,
    plain,
)
from mocofast.data.store import require
from mocofast.errors import UsageError

_ROWS_AT_ONCE = 32
_BUFFER_BYTES = 1 << 20
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp")


class Columns(NamedTuple):
    """The user's choice, where the file leaves one."""

    image: str | None = None
    label: str | None = None


class TableRow(NamedTuple):
    name: str
    label: str | None
    data: bytes


def table_rows(
    stream: IO[bytes], where: str, wanted: Columns, folder: str | None
) -> Iterator[TableRow]:
    """A row may hold only its image's path. That is followed from a local `folder`."""
    schema, read_batches = _open(stream)
    features = _features(schema)
    for name in filter(None, wanted):
        if name not in schema.names:
            raise UsageError(f"{where} has no column {name!r}. It has {', '.join(schema.names)}.")
    image = wanted.image or _image_column(schema, where)
    label = wanted.label or _label_column(schema, features, where)
    classes = features.get(label, {}).get("names")

    rows = (row for batch in read_batches([image, *filter(None, [label])]) for row in batch)
    for number, row in enumerate(rows):
        cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
        data, path = cell["bytes"], cell.get("path")
        if isinstance(data, str):
            data, path = None, data
        if data is None and path:
            data = _read_beside(path, folder, where)
        name = os.path.basename(path or "").replace("\0", "") or f"{number:06d}"
        yield TableRow(name, _class_name(row[label], classes) if label else None, data or b"")


def _open(stream: IO[bytes]) -> tuple[Any, Any]:
    """The schema, and a function from names of columns to batches of rows."""
    pyarrow = require("pyarrow", "parquet", "Reading parquet")
    start = stream.peek(8)  # type: ignore[attr-defined]
    if start.startswith(b"PAR1"):
        parquet = require("pyarrow.parquet", "parquet", "Reading parquet")
        # With a buffer it reads page by page. A row group can be the whole file.
        file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        return file.schema_arrow, lambda names: (
            batch.to_pylist()
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
        )
    if start.startswith(b"ARROW1"):
        stream.seek(8)  # Arrow's file format is its stream format, after this mark.
    reader = pyarrow.ipc.open_stream(stream)
    return reader.schema, lambda names: (batch.select(names).to_pylist() for batch in reader)


def _features(schema: Any) -> dict[str | None, Any]:
    """What `datasets` says of each column, such as the names of its classes."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


def _image_column(schema: Any, where: str) -> str:
    candidates = [
        column.name
        for column in schema
        if str(column.type).startswith(("binary", "large_binary", "struct<bytes:", "struct<path:"))
    ]
    if not candidates:
        raise UsageError(
            f"{where} has no column of image bytes, only {', '.join(schema.names)}. "
            "If it lists paths, name that column with --image_column."
        )
    candidates = [name for name in candidates if plain(name) in _IMAGE_NAMES] or candidates
    if len(candidates) > 1:
        raise ambiguous("image", candidates, where, "Choose with --image_column.")
    return str(candidates[0])


def _label_column(schema: Any, features: dict[str | None, Any], where: str) -> str | None:
    simple = [
        column.name
        for column in schema
        if not column.type.num_fields and "binary" not in str(column.type)
    ]
    classes = [name for name in simple if features.get(name, {}).get("_type") == "ClassLabel"]
    named = [name for name in simple if is_label_name(name) or plain(name) == "cls"]
    return label_column(classes or named, where, "Choose with --label_column.")


def _class_name(cell: Any, classes: list[str] | None) -> str | None:
    if classes is not None and isinstance(cell, int):
        return classes[cell] if cell >= 0 else None  # A test set's labels are -1.
    return label_text(cell) or None


def _read_beside(path: str, folder: str | None, where: str) -> bytes:
    file = os.path.join(folder, path) if folder is not None else None
    if file is None or not os.path.isfile(file):
        raise UsageError(
            f"{where} holds only the paths of its images, and {path} is not here. "
            "Pack it where they are, or save it with their bytes."
        )
    with open(file, "rb") as image:
        return image.read()
