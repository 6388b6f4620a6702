"""What a command is, and the pieces that commands share."""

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
    """`values` is printed under `--json`, and `text` otherwise."""

    values: dict[str, Any]
    text: str | list[str]  # A list of lines wherever they hold names, which may hold line breaks.
    status: int = 0


STOPPED = Result({"interrupted": True}, "Saved. The same command continues.", CONTINUE_ME)


class Command(NamedTuple):
    name: str
    help: str
    declare: Callable[[Parser], object]
    run: Callable[[Namespace], Result]


def add_weights(parser: Parser) -> None:
    kinds = "a run, a checkpoint, a state dict, FILE:KEY, a model's folder, or hf-hub:NAME"
    parser.add_argument("checkpoint", type=str, help=kinds)
    parser.add_argument(
        "--arch",
        "--model.arch",
        type=str | None,
        help="of a plain state dict that is no ResNet, or an import:",
    )
    parser.add_argument("--image_size", type=int | None, help="by default, as in pretraining")


def add_overwrite(parser: Parser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not ours")


def guarded_output(
    overwrite: bool,
    data: DataConfig,
    out: str | Path,
    kind: Kind,
    flag: str,
    inputs: Iterable[str] = (),
) -> Output:
    """It is no file of the dataset either."""
    from mocofast.data.index.cache import open_index

    output = Output(out, kind, overwrite, inputs, flag)
    if data.path and output.path.exists():
        output.protect(open_index(data.path, data).files())
    return output


def interpret_if_asked(config: Config) -> None:
    """Triton reads the variable as it is imported, which importing torchvision does."""
    import torch

    if config.train.kernels == "triton" and not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def figure(value: float | None, format: str) -> str:
    return "-" if value is None else format.format(value)
