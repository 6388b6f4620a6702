"""The `Command` and `Result` types, and the flags and helpers that several commands share."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.marks import Kind
from mocofast.base.outputs import Output
from mocofast.base.terminal import printable
from mocofast.data.config import DataConfig
from mocofast.engine.config import Config

CONTINUE_ME = os.EX_TEMPFAIL


class Result(NamedTuple):
    """A command's output and exit status. `values` is printed under `--json`, else `text`."""

    values: dict[str, Any]
    # Text with file names must be a list of lines, so that a line break in a name is escaped.
    text: str | list[str]
    status: int = 0


STOPPED = Result({"interrupted": True}, "Saved. The same command continues.", CONTINUE_ME)


class Command(NamedTuple):
    name: str
    help: str
    declare: Callable[[Parser], object]
    run: Callable[[Namespace], Result]


def add_weights(parser: Parser, description: str = "") -> None:
    kinds = description or (
        "the weights: a run folder, a checkpoint, a state dict, FILE:KEY for one network inside "
        "a file, a model's folder, or hf-hub:NAME"
    )
    parser.add_argument("checkpoint", type=str, help=kinds)
    parser.add_argument(
        "--arch",
        "--model.arch",
        type=str | None,
        help="the backbone's architecture, such as timm/NAME. It is needed for a plain state dict "
        "that is not a ResNet, and for your own import:MODULE:FUNCTION",
    )
    parser.add_argument(
        "--image_size",
        type=int | None,
        help="the input resolution, in pixels per side; by default, as in pretraining. For `eval "
        "segment` it is the shorter side, by default each image's own up to 512",
    )


def add_overwrite(parser: Parser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing output file even if mocofast did not write it, or it was "
        "changed since",
    )


def guarded_output(
    overwrite: bool,
    data: DataConfig,
    out: str | Path,
    kind: Kind,
    flag: str,
    inputs: Iterable[str] = (),
) -> Output:
    """Return the `Output` for the file `out`, after also checking that it is no file of `data`.

    Raise `UsageError` if writing it would overwrite a file of that dataset, or one of the `inputs`.
    """
    from mocofast.data.index.cache import open_index

    output = Output(out, kind, overwrite, inputs, flag)
    if data.path and output.path.exists():
        output.protect(open_index(data.path, data).files())
    return output


def interpret_if_asked(config: Config) -> None:
    """Turn on Triton's interpreter if the config asks for Triton kernels and there is no GPU.

    Call this before importing Triton or torchvision, which imports Triton, because Triton reads
    TRITON_INTERPRET as it is imported.
    """
    import torch

    if config.train.kernels == "triton" and not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def figure(value: float | None, format: str) -> str:
    return "-" if value is None else format.format(value)
