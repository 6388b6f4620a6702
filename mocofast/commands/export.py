"""export and report."""

from pathlib import Path

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import Command, Result, add_weights


def _declare_export(parser: Parser) -> None:
    formats = ("torchvision", "timm", "detectron2", "moco", "onnx")
    add_weights(parser)
    parser.add_argument("--format", choices=formats, required=True, help="the target library")
    parser.add_argument("--out", type=str, required=True, help="a file; for timm, a folder")


def _export(arguments: Namespace) -> Result:
    from mocofast.engine.export.writers import export

    weights = {name: arguments[name] for name in ("checkpoint", "arch", "image_size")}
    paths, error = export(arguments.format, Path(arguments.out), **weights)
    files = [str(path) for path in paths]
    text = f"Wrote {', '.join(files)}. Read back, its features are within {error:.0e} of ours."
    return Result({"files": files, "feature_error": error}, text)


def _declare_report(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--out", type=str, required=True, help="an .html file")


def _report(arguments: Namespace) -> Result:
    from mocofast.engine.metrics.report import write_report

    runs = {run.name: run.summary() for run in write_report(arguments.runs, Path(arguments.out))}
    return Result({"runs": runs, "out": arguments.out}, f"Wrote {arguments.out}.")


COMMANDS = [
    Command("export", "hand the weights to another library", _declare_export, _export),
    Command("report", "one HTML page of curves and tables", _declare_report, _report),
]
