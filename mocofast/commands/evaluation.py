"""eval, embed, similar, export and report."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import STOPPED, Command, Result
from mocofast.data.config import BackendName
from mocofast.engine.config import Features, Precision
from mocofast.signals import Stopped

if TYPE_CHECKING:
    from mocofast.engine.evaluation.accuracy import Accuracy
    from mocofast.engine.evaluation.jobs import Evaluation

_CHECKPOINT = "a run, a checkpoint, a state dict, a timm folder, or such as hf-hub:timm/NAME"
_FINETUNE_WEIGHT_DECAY = 1e-4


def _declare_weights(parser: Parser) -> None:
    parser.add_argument("checkpoint", type=str, help=_CHECKPOINT)
    parser.add_argument("--arch", type=str | None, help="of a plain state dict that is no ResNet")
    parser.add_argument("--image_size", type=int | None, help="by default, as in pretraining")


def _declare_loading(parser: Parser, precision: Precision) -> None:
    _declare_weights(parser)
    parser.add_argument("--batch_size", type=int, default=256, help="over all ranks")
    parser.add_argument("--precision", type=Precision, default=precision, help="of the backbone")
    parser.add_argument("--backend", type=BackendName, default="auto", help="as data.backend")
    parser.add_argument("--workers", type=int | None, help="as data.workers")
    parser.add_value_range("by default, as in pretraining")
    parser.add_max_unusable()


def _declare_labelled(parser: Parser, precision: Precision) -> None:
    _declare_loading(parser, precision)
    parser.add_argument("--train", type=str, required=True, help="labelled images to learn from")
    parser.add_argument("--val", type=str, required=True, help="labelled images to classify")


def _evaluation(arguments: Namespace) -> "Evaluation":
    from mocofast.engine.evaluation.jobs import Evaluation

    return Evaluation(**{field.name: arguments[field.name] for field in fields(Evaluation)})


def _scored(accuracy: "Accuracy") -> Result:
    return Result(accuracy.as_dict(), f"top-1 {accuracy.top1:.2f}% on {accuracy.images:,} images")


def _declare_knn(parser: Parser) -> None:
    _declare_labelled(parser, "fp32")
    parser.add_argument("--features", type=Features, default="pooled", help="what is compared")


def _knn(arguments: Namespace) -> Result:
    return _scored(_evaluation(arguments).knn(arguments.train, arguments.val, arguments.features))


def _declare_classifier(parser: Parser, finetune: bool) -> None:
    _declare_labelled(parser, "auto")
    parser.add_argument("--epochs", type=int, default=100, help="passes over --train")
    parser.add_argument("--lr", type=float, default=0.03 if finetune else 30.0, help="at the start")
    parser.add_argument("--out", type=str, default="", help="also save the classifier in this file")
    if not finetune:
        parser.add_argument(
            "--cached",
            action="store_true",
            help="fast: features computed once, with no augmentation",
        )


def _classify(arguments: Namespace, finetune: bool) -> Result:
    from mocofast.engine.evaluation.classifier import Protocol

    protocol = Protocol(
        epochs=arguments.epochs,
        lr=arguments.lr,
        weight_decay=_FINETUNE_WEIGHT_DECAY if finetune else 0.0,
        finetune=finetune,
        cached=not finetune and arguments.cached,
    )
    job = _evaluation(arguments)
    try:
        return _scored(job.classify(arguments.train, arguments.val, protocol, arguments.out))
    except Stopped:
        return STOPPED


def _declare_embed(parser: Parser) -> None:
    _declare_loading(parser, "fp32")
    parser.add_argument("--data", type=str, required=True, help="the images")
    parser.add_argument("--out", type=str, required=True, help="an .npz file")


def _embed(arguments: Namespace) -> Result:
    images, width = _evaluation(arguments).embed(arguments.data, arguments.out)
    text = f"Wrote {images:,} x {width} features to {arguments.out}."
    return Result({"images": images, "width": width, "out": arguments.out}, text)


def _declare_similar(parser: Parser) -> None:
    _declare_loading(parser, "fp32")
    parser.add_argument("--data", type=str, required=True, help="the images")
    parser.add_argument("--out", type=str, required=True, help="a .png file")
    parser.add_argument("--rows", type=int, default=8, help="images to find neighbours for")
    parser.add_argument("--neighbours", type=int, default=7, help="for each of them")
    parser.add_argument("--seed", type=int, default=0, help="another one draws other images")


def _similar(arguments: Namespace) -> Result:
    options = {name: arguments[name] for name in ("data", "out", "rows", "neighbours", "seed")}
    rows = _evaluation(arguments).similar(**options)
    text = f"Wrote {arguments.out}: {len(rows)} images, each beside its nearest neighbours."
    return Result({"out": arguments.out, "rows": rows}, text)


def _declare_export(parser: Parser) -> None:
    formats = ("torchvision", "timm", "detectron2", "moco", "onnx")
    _declare_weights(parser)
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
    Command("eval knn", "weighted kNN accuracy", _declare_knn, _knn),
    Command(
        "eval linear",
        "accuracy of a linear classifier on the frozen backbone",
        partial(_declare_classifier, finetune=False),
        partial(_classify, finetune=False),
    ),
    Command(
        "eval finetune",
        "accuracy after training the whole backbone",
        partial(_declare_classifier, finetune=True),
        partial(_classify, finetune=True),
    ),
    Command("embed", "write the backbone's pooled features", _declare_embed, _embed),
    Command("similar", "draw images beside their nearest neighbours", _declare_similar, _similar),
    Command("export", "hand the weights to another library", _declare_export, _export),
    Command("report", "one HTML page of curves and tables", _declare_report, _report),
]
