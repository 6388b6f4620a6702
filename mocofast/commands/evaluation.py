"""The commands `eval`, `predict`, `embed` and `similar`, which run trained weights on images."""

from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Literal

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import STOPPED, Command, Result, add_overwrite, add_weights
from mocofast.data.config import BackendName
from mocofast.engine.config import OPTIONS, Features, Precision

if TYPE_CHECKING:
    from mocofast.engine.evaluation.jobs import Evaluation


def _declare_backbone(parser: Parser, precision: Precision, predicts: bool = False) -> None:
    classifier = "the classifier that `eval linear --out` or `eval finetune --out` saved"
    add_weights(parser, classifier if predicts else "")
    # Error messages that are shared with pretraining name these options by their config keys, so
    # each flag is also accepted under that name.
    parser.add_argument(
        "--precision",
        "--train.precision",
        type=Precision,
        default=precision,
        help="the number format in which the backbone computes",
    )
    parser.add_argument(
        "--channels",
        "--data.channels",
        type=int | None,
        help="the number of channels (bands) in an image; by default, the number that the weights "
        "take. RGB weights are adapted to any number",
    )
    parser.add_value_range("by default, as in pretraining")
    if not predicts:  # `predict` lists every unusable file, and has no limit on them.
        parser.add_max_unusable()
    parser.add_dataset_keys()


def _declare_loading(parser: Parser, precision: Precision, predicts: bool = False) -> None:
    _declare_backbone(parser, precision, predicts)
    parser.add_argument(
        "--batch_size",
        type=int,
        default=256,
        help="the number of images in a batch, summed over all ranks",
    )
    parser.add_argument(
        "--backend",
        "--data.backend",
        type=BackendName,
        default="auto",
        help="the loader backend that decodes and crops the images",
    )
    color = OPTIONS["data.color"]
    parser.add_argument(
        "--color",
        "--data.color",
        type=color.type,
        default=color.default,
        help="where the loader's colour operations run, as in pretraining's data.color",
    )
    parser.add_argument(
        "--workers",
        "--data.workers",
        type=int | None,
        help="the number of loader processes per rank; by default, chosen from the core count",
    )


def _declare_groups(parser: Parser) -> None:
    parser.add_argument(
        "--group_column",
        "--data.group_column",
        type=str | None,
        help="the column that identifies related images, such as a patient ID. They are never "
        "each other's neighbours. By default, it is the pretraining run's column if the "
        "images have it. Give '' for none",
    )


def _declare_labelled(parser: Parser, precision: Precision) -> None:
    _declare_loading(parser, precision)
    _declare_groups(parser)
    parser.add_argument(
        "--train", type=str, required=True, help="the labelled images to learn from"
    )
    parser.add_argument(
        "--val", type=str, required=True, help="the labelled images on which accuracy is measured"
    )
    parser.add_argument(
        "--label_fraction",
        type=float,
        default=1.0,
        help="use only this fraction of the images in each class of --train",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the random seed for choosing a fraction of the labels, and for training a classifier",
    )


def _declare_knn(parser: Parser) -> None:
    _declare_labelled(parser, "fp32")
    parser.add_argument(
        "--features",
        type=Features,
        default="pooled",
        help="the features to compare: the backbone's pooled output, or the projection head's "
        "output",
    )
    parser.add_argument(
        "--k",
        type=int | None,
        help="the number of neighbours that vote; by default, chosen from the sizes of the "
        "classes in --train, and at most 200",
    )


def _declare_classifier(parser: Parser) -> None:
    _declare_labelled(parser, "auto")
    parser.add_argument(
        "--epochs", type=int, default=100, help="the number of training passes over --train"
    )
    parser.add_argument("--out", type=str, default="", help="also save the classifier in this file")
    add_overwrite(parser)


def _declare_linear(parser: Parser) -> None:
    _declare_classifier(parser)
    parser.add_argument(
        "--lr",
        type=float | None,
        help="the initial learning rate; by default, the one that does best on held-out training "
        "images. The MoCo paper uses 30",
    )
    parser.add_argument(
        "--cached",
        action="store_true",
        help="compute the features once and train on those. That is much faster, but has no "
        "augmentation",
    )


def _declare_finetune(parser: Parser) -> None:
    _declare_classifier(parser)
    parser.add_argument("--lr", type=float, default=0.03, help="the initial learning rate")


def _eval(protocol: Literal["knn", "linear", "finetune"], arguments: Namespace) -> Result:
    from mocofast.engine.evaluation.accuracy import Accuracy
    from mocofast.engine.evaluation.jobs import evaluate

    options = {name: value for name, value in arguments.as_dict().items() if name != "json"}
    values = evaluate(protocol=protocol, **options)
    return STOPPED if values == STOPPED.values else Result(values, Accuracy(**values).describe())


def _declare_segment(parser: Parser) -> None:
    _declare_backbone(parser, "fp32")
    layout = "a folder with `images/` and `masks/`, where each mask has its image's file stem"
    parser.add_argument("--train", type=str, required=True, help=f"the training set: {layout}")
    parser.add_argument("--val", type=str, required=True, help=f"the validation set: {layout}")
    parser.add_argument(
        "--seed", type=int, default=0, help="the random seed for training the linear probe"
    )
    parser.add_argument(
        "--out",
        type=str,
        default="",
        help="also draw some validation images, their masks and the predictions in this .png file",
    )
    add_overwrite(parser)


def _segment(arguments: Namespace) -> Result:
    score = _evaluation(arguments).segment(arguments.train, arguments.val)
    written = [f"Wrote {arguments.out}."] if arguments.out else []
    return Result(score.as_dict(), [*score.describe(), *written])


def _evaluation(arguments: Namespace) -> "Evaluation":
    from mocofast.engine.evaluation.jobs import Evaluation

    names = [field.name for field in fields(Evaluation) if field.name in arguments]
    return Evaluation(**{name: arguments[name] for name in names})


def _declare_images(parser: Parser, out: str, predicts: bool = False) -> None:
    _declare_loading(parser, "fp32", predicts)
    parser.add_argument(
        "--data",
        type=str,
        required=True,
        help="the images: a folder, tar shards or a file that lists images",
    )
    parser.add_argument("--out", type=str, required=True, help=out)
    add_overwrite(parser)


def _declare_embed(parser: Parser) -> None:
    _declare_images(parser, "the .npz file that the features are saved in")
    _declare_groups(parser)


def _embed(arguments: Namespace) -> Result:
    images, width = _evaluation(arguments).embed(arguments.data)
    text = f"Wrote {images:,} x {width} features to {arguments.out}."
    return Result({"images": images, "width": width, "out": arguments.out}, [text])


def _declare_predict(parser: Parser) -> None:
    out = "the .csv file to write, with the columns path, class and probability"
    _declare_images(parser, out, predicts=True)


def _predict(arguments: Namespace) -> Result:
    found = _evaluation(arguments).predict(arguments.data)
    lines = [f"Wrote the classes of {found.images:,} images to {arguments.out}."]
    if found.unusable:
        lines.append(f"{len(found.unusable):,} unusable files, named above, have no row.")
    return Result(found._asdict() | {"out": arguments.out}, lines)


def _declare_similar(parser: Parser) -> None:
    _declare_images(parser, "the .png file that the picture is saved in")
    _declare_groups(parser)
    parser.add_argument(
        "--before",
        type=str,
        default="",
        help="other weights, such as those before pretraining, whose neighbours are drawn "
        "alongside for comparison",
    )
    parser.add_argument(
        "--rows", type=int, default=8, help="the number of random images to find neighbours for"
    )
    parser.add_argument(
        "--neighbours", type=int, default=7, help="the number of neighbours drawn for each image"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the random seed that chooses the images"
    )


def _similar(arguments: Namespace) -> Result:
    options = {name: arguments[name] for name in ("data", "rows", "neighbours", "before")}
    *earlier, rows = _evaluation(arguments).similar(**options)
    values = {"out": arguments.out, "rows": rows} | ({"rows_before": earlier[0]} if earlier else {})
    text = f"Wrote {arguments.out}: {len(rows)} images, each beside its nearest neighbours."
    return Result(values, [text])


COMMANDS = [
    Command(
        "eval knn",
        "measure the accuracy of a weighted kNN classifier",
        _declare_knn,
        partial(_eval, "knn"),
    ),
    Command(
        "eval linear",
        "measure a linear classifier's accuracy on the frozen backbone",
        _declare_linear,
        partial(_eval, "linear"),
    ),
    Command(
        "eval finetune",
        "measure the accuracy after fine-tuning the whole backbone",
        _declare_finetune,
        partial(_eval, "finetune"),
    ),
    Command(
        "eval segment",
        "measure a per-pixel linear probe's mIoU on the frozen backbone",
        _declare_segment,
        _segment,
    ),
    Command("predict", "label new images with a saved classifier", _declare_predict, _predict),
    Command(
        "embed", "write each image's pooled backbone features to a file", _declare_embed, _embed
    ),
    Command("similar", "draw images beside their nearest neighbours", _declare_similar, _similar),
]
