"""The commands `export`, which converts weights, and `report`, which charts runs in HTML."""

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import Command, Result, add_overwrite, add_weights


def _declare_export(parser: Parser) -> None:
    formats = ("torchvision", "timm", "transformers", "detectron2", "moco", "onnx", "state_dict")
    add_weights(parser)
    parser.add_argument(
        "--format", choices=formats, required=True, help="the library or file format to export to"
    )
    parser.add_argument(
        "--out",
        type=str,
        required=True,
        help="the file to write, or the folder for timm and transformers",
    )
    add_overwrite(parser)


def _export(arguments: Namespace) -> Result:
    from mocofast.engine.export.writers import export

    names = "format", "out", "checkpoint", "arch", "image_size", "overwrite"
    paths, error, settings, classes = export(**{name: arguments[name] for name in names})
    files = [str(path) for path in paths]
    values = {key.partition(".")[2]: value for key, value in settings.items()}
    bands = {1: "grey", 3: "RGB"}.get(values["channels"], f"{values['channels']} bands")
    lines = [
        f"Wrote {', '.join(files)}.",
        f"The export was loaded again, and its outputs have a relative error of {error:.1g}.",
        f"It takes {bands} from 0 to 1, normalised with mean {values['mean']} and std "
        f"{values['std']}. It is for images of {values['image_size']} px.",
    ]
    if classes:
        lines.append(f"It gives the logits of {len(classes):,} classes, whose names it holds.")
    if values["value_range"] and isinstance(values["value_range"][0], tuple):
        lines.append(f"In deep images, each band's 0 and 1 are {values['value_range']}.")
    elif values["value_range"]:
        lines.append(
            "In deep images, {:g} is black and {:g} is white.".format(*values["value_range"])
        )
    if arguments.format == "detectron2" and values["channels"] not in (1, 3):
        lines.append(
            f"Detectron2 cannot read {bands} itself. Give it a dataset mapper that returns them "
            "in their order, from 0 to 255."
        )
    return Result({"files": files, "feature_error": error, "classes": classes, **values}, lines)


def _declare_report(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", help="the folders of one or more runs")
    parser.add_argument(
        "--out", type=str, required=True, help="the .html file that the report is saved in"
    )
    add_overwrite(parser)


def _report(arguments: Namespace) -> Result:
    from mocofast.engine.metrics.report import write_report

    written = write_report(arguments.runs, arguments.out, arguments.overwrite)
    runs = {run.name: run.summary() for run in written}
    return Result({"runs": runs, "out": arguments.out}, [f"Wrote {arguments.out}."])


COMMANDS = [
    Command("export", "save the weights in another library's format", _declare_export, _export),
    Command(
        "report", "write one HTML page with the curves and tables of runs", _declare_report, _report
    ),
]
