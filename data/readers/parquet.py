"""Reading images and labels from parquet or Arrow files, such as Hugging Face's datasets."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mocofast.base.errors import UsageError
from mocofast.base.urls import is_url
from mocofast.data.labels.labels import field_named, is_label_name, label_text, plain
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import folder_of, format_of, require, splits_among
from mocofast.data.readers.records import Place, Record, whole
from mocofast.data.store.clients import Version

_ROWS_AT_ONCE, _BUFFER_BYTES, _FILES_AT_ONCE = 32, 1 << 20, 16
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp")
_BULKY = re.compile("binary|struct|list.*(float|double)")  # Types of columns that hold no label.


def parquet_rows(
    place: Place, name: str, version: Version, image: str
) -> Iterator[tuple[Record, bytes]]:
    """Yield a record and the image's bytes for each row of a parquet or Arrow file.

    `image` names the column of images. If it is empty, the column is inferred.
    """
    where = place.path(name)
    partitions = {key: unquote(value) for key, value in re.findall(r"([^/]+)=([^/]+)/", name)}
    with whole(where, "parquet"), place.store.open(where, version) as stream:
        schema, read_batches = _open(stream)
        image, classes = _image_column(schema, image, where), _class_names(schema)
        others = [column.name for column in schema if not _BULKY.search(str(column.type))]
        rows = (row for batch in read_batches(list({image, *others})) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            cell = row.pop(image)
            data, path = (
                (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            )
            if isinstance(data, str):
                data, path = None, data
            if data is None and path:
                data = _read_beside(path, where, place)
            file = os.path.basename(path or "").replace("\0", "") or f"{number:06d}"
            fields = {
                key: label_text(_named(value, classes.get(key))) for key, value in row.items()
            }
            yield Record(f"{name}/{file}", partitions | fields), data or b""


def require_one_dataset(place: Place, names: list[str]) -> None:
    if place.kind == "folder" and (splits := splits_among(names)):
        split = next((split for split in splits if split.startswith("train")), splits[0])
        name = next(name for name in names if split in name.lower())
        end = name.lower().rindex(split) + len(split)
        raise UsageError(
            f"{place.location} holds the splits {', '.join(splits)}. Name the files of one, such "
            f"as '{place.path(name[:end])}{'/*' if name[end] == '/' else '*'}'."
        )

    def labels_of(name: str) -> dict[str, list[str]]:
        with whole(place.path(name), "parquet"), place.store.open(place.path(name)) as stream:
            schema, _ = _open(stream)
        stated: dict[str, list[str]] = {
            column: [] for column in schema.names if is_label_name(column)
        }
        return stated | {column: sorted(each) for column, each in _class_names(schema).items()}

    first, *others = map_in_threads(labels_of, names, _FILES_AT_ONCE)
    for name, labels in zip(names[1:], others, strict=True):
        if labels != first:
            raise UsageError(
                f"{names[0]} and {name} disagree on their labels: {str(first)[:200]} against "
                f"{str(labels)[:200]}. Pack the files of one dataset."
            )


def _open(stream: Any) -> tuple[Any, Any]:
    """Open a parquet or Arrow stream, and return its schema and a function that reads its rows.

    The function takes a list of column names, and yields batches of rows with those columns.
    """
    pyarrow, found = require("pyarrow", "parquet"), format_of(stream.peek(8))
    if found == "parquet":
        # With a buffer, pyarrow reads page by page. Otherwise it reads a whole row group, which can
        # be the whole file.
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        file = require("pyarrow.parquet", "parquet").ParquetFile(stream, **options)
        return file.schema_arrow, lambda names: file.iter_batches(_ROWS_AT_ONCE, None, names, False)
    # Arrow's file format is its stream format, after a signature of 8 bytes.
    stream.seek(8 if found == "arrow" else 0)
    reader = pyarrow.ipc.open_stream(stream)
    return reader.schema, lambda names: (batch.select(names) for batch in reader)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the class names of each label column, from Hugging Face's metadata in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {}).items()
    return {name: each["names"] for name, each in features if "names" in each}


def _named(cell: Any, classes: list[str] | None) -> Any:
    if classes is None or not isinstance(cell, int):
        return cell
    return classes[cell] if cell >= 0 else None  # A test set's labels are -1.


def _image_column(schema: Any, wanted: str, where: str) -> str:
    types = ("binary", "large_binary", "struct<bytes:", "struct<path:")
    candidates = [column.name for column in schema if str(column.type).startswith(types)]
    candidates = [name for name in candidates if plain(name) in _IMAGE_NAMES] or candidates
    wanted = field_named(wanted, schema.names)
    if wanted in schema.names or (len(candidates) == 1 and not wanted):
        return wanted or str(candidates[0])
    problem = f"no column {wanted!r}" if wanted else "no column of image bytes"
    if candidates and not wanted:
        problem = f"images in {', '.join(map(repr, candidates))}"
    raise UsageError(
        f"{where} has {problem}. Choose with --image_column, among {', '.join(schema.names)}. "
        "The column may also hold paths."
    )


def _read_beside(path: str, where: str, place: Place) -> bytes:
    file = os.path.join(folder_of(where), path)
    if is_url(where) or not os.path.isfile(file):
        raise UsageError(
            f"{where} holds only the paths of its images, and {path} is not here. "
            "Pack it where they are, or save it with their bytes."
        )
    return place.store.read(file)
