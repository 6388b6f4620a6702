"""The commands `data scan`, `data pack` and `data preview`, which check or convert datasets."""

import logging
import re

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.errors import UsageError
from mocofast.base.outputs import Output, local_path
from mocofast.commands.command import Command, Result, add_overwrite, interpret_if_asked, table
from mocofast.data.config import DataConfig

log = logging.getLogger(__name__)
_PREVIEWED, _MOST_LISTED = 12, 3


def _declare_source(parser: Parser, sources: str) -> None:
    parser.add_argument("path", type=str, help=sources)
    parser.add_argument(
        "--workers",
        type=int | None,
        help="the number of worker processes; by default, one per core",
    )
    limit = DataConfig().max_pixels
    parser.add_argument(
        "--max_pixels",
        type=int,
        default=limit,
        help="the most pixels that an image may have. A larger image counts as unusable",
    )
    parser.add_argument(
        "--channels",
        "--data.channels",
        type=int,
        default=3,
        help="the number of channels (bands) in an image. With 3 or 1, images are read as RGB or "
        "grey",
    )
    parser.add_dataset_keys()


def _config(arguments: Namespace) -> DataConfig:
    keys = (
        "max_pixels",
        "max_unusable",
        "value_range",
        "label_column",
        "root",
        "cache_gb",
        "channels",
        "group_column",
    )
    return DataConfig(**{key: arguments[key] for key in keys if key in arguments})


def _workers(arguments: Namespace) -> int:
    from mocofast.data.parallel.workers import available_cores

    wanted = DataConfig(workers=arguments.workers).workers
    return available_cores() if wanted is None else wanted


def _declare_scan(parser: Parser) -> None:
    _declare_source(
        parser, "the dataset: a folder of images, tar shards or a file that lists images"
    )
    parser.add_value_range("the scan reports whether this range suits the images")


def _scan(arguments: Namespace) -> Result:
    from mocofast.base.console import track
    from mocofast.data.band_statistics import measure_range
    from mocofast.data.index.cache import open_index
    from mocofast.data.survey import index_notes
    from mocofast.data.tools.scan import scan, summarise

    config = _config(arguments)
    index = open_index(arguments.path, config)
    notes = index_notes(index)
    given, (config, fault) = config.value_range, measure_range(index, config)
    results = scan(index, config, _workers(arguments))
    found = summarise(track(results, "scanning", len(index)), config, fault)
    found |= {"classes": len(index.labels.classes), "ignored": index.ignored}
    found["notes"] = notes + found["notes"]
    counts = {
        "usable": found["usable"],
        "unusable": len(found["unusable"]),
        "classes": index.labels.describe(),
    }
    if config.value_range != given:
        found["value_range"] = config.value_range
        counts["deep values"] = ", ".join(
            f"{low:g} to {high:g}" for low, high in found["value_range"]
        )
    elif found["value_range"]:
        counts["deep values"] = "{:g} to {:g}".format(*found["value_range"])
    labels = {"smallest": "fewest pixels", "largest": "most pixels"}
    sizes = {labels.get(name, name): size for name, size in found["sizes"].items()}
    lines = table((counts | found["formats"] | sizes).items()).splitlines()
    lines += _listed(found["unusable"]) + [f"note: {note}" for note in found["notes"]]
    return Result(found, lines)


def _listed(unusable: list[dict[str, str]]) -> list[str]:
    """Return report lines that list the unusable files, each with its reason.

    A reason that many files share is given once, with a few of those files.
    """
    alike: dict[str, list[dict[str, str]]] = {}
    for each in unusable:
        # Decoders' messages often differ only in a byte count, so their numbers are masked.
        is_decoders = each["reason"].startswith("damaged")
        reason = re.sub(r"\d+", "N", each["reason"]) if is_decoders else each["reason"]
        alike.setdefault(reason, []).append(each)
    lines = []
    for reason, files in alike.items():
        if len(files) <= _MOST_LISTED:
            lines += [f"{each['path']}: {each['reason']}" for each in files]
            continue
        lines += [f"{len(files):,} files: {reason}"]
        lines += [f"  {each['path']}" for each in files[:_MOST_LISTED]]
        lines += [f"  and {len(files) - _MOST_LISTED:,} more, which --json lists"]
    return lines


def _declare_pack(parser: Parser) -> None:
    _declare_source(
        parser,
        "the dataset to pack: anything that training reads, parquet files or compressed archives",
    )
    parser.add_argument("--out", type=str, required=True, help="a new folder for the shards")
    parser.add_argument("--shard_size", type=int, default=4096, help="the most images in a shard")
    parser.add_argument(
        "--max_side",
        type=int | None,
        help="downscale images whose longer side exceeds this many pixels, and store those as JPEG",
    )
    parser.add_argument(
        "--jpeg", action="store_true", help="store all images as JPEG, which is lossy"
    )
    parser.add_value_range("if it is given, such images are stored with 8 bits")
    parser.add_max_unusable()
    parser.add_argument(
        "--group_column",
        type=str,
        default="",
        help="the column that identifies related images, such as a patient ID. The pack keeps it "
        "however many distinct values it has",
    )
    parser.add_argument(
        "--image_column",
        type=str,
        default="",
        help="the parquet column that holds the images. It is needed only if that is ambiguous",
    )


def _pack(arguments: Namespace) -> Result:
    from mocofast.data.pack.convert import Converter
    from mocofast.data.pack.pack import Pack

    index, lost, ignored = Pack(
        source=arguments.path,
        out=local_path(arguments.out).resolve(),
        shard_size=arguments.shard_size,
        converter=Converter(_config(arguments), arguments.max_side, arguments.jpeg),
        image_column=arguments.image_column,
        workers=_workers(arguments),
    ).run()
    unusable, shards = [each.as_row() for each in lost], len(index.shards)
    text = f"Packed {len(index):,} files into {shards:,} shards in {arguments.out}."
    if unusable:
        text += f" {len(unusable):,} of them are unusable, and training will replace them:"
    values = {"images": len(index), "classes": len(index.labels.classes), "shards": shards}
    lines = [f"Classes: {index.labels.describe()}", text, *_listed(unusable)]
    return Result(values | {"unusable": unusable, "ignored": ignored, "out": arguments.out}, lines)


def _declare_preview(parser: Parser) -> None:
    parser.add_pretrain_options(out="the .png file that the picture is saved in")
    add_overwrite(parser)


def _preview(arguments: Namespace) -> Result:
    config = arguments.config
    if not arguments.out.lower().endswith(".png"):
        raise UsageError("Set --out to the .png file that the sheet goes to.")
    inputs = config.data.path, *arguments.config_files
    output = Output(arguments.out, "a picture", arguments.overwrite, inputs)
    interpret_if_asked(config)
    from mocofast.base.console import announce
    from mocofast.data.band_statistics import measure_range
    from mocofast.data.survey import check_dataset
    from mocofast.data.tools.preview import preview_sheet
    from mocofast.engine.distributed.ranks import Ranks, local_device
    from mocofast.engine.inputs import check_transform, make_loader, make_sampler
    from mocofast.engine.runtime.plan import loader_runtime
    from mocofast.engine.training.settings import Request

    request = Request(config, Ranks(local_device()), runs_model=False)
    index, ranks = request.index, request.ranks
    output.protect(index.files())
    # A preview is how a user spots images with no contrast, so they get a note, not an error.
    measured, fault = measure_range(index, request.draft.data)
    config = request.resolve(kept={"data.value_range": measured.value_range})
    check_dataset(index, config.data, refuse_flat=False, range_fault=fault)
    check_transform(config)
    shown_images = min(_PREVIEWED, len(index))
    sampler = make_sampler(config, len(index), ranks, shown_images, partners=index.groups)
    # No model runs, so the precision that the config asks for does not matter.
    runtime = loader_runtime(config.override({"train.precision": "fp32"}), ranks)
    loader = make_loader(index, config.data, runtime, sampler.groups)
    announce({"loader": loader.settings.describe()}, loader.settings.notes)
    sheet, shown, unusable = preview_sheet(loader, sampler.plan(0))
    for _, path, reason in dict.fromkeys(unusable):
        log.warning(f"{path} is unusable ({reason}). Its stand-in is shown.")
    with output.write("png") as file:
        sheet.save(file, "PNG")
    files = [index.path(sample) for sample in shown]
    lines = [f"Wrote {arguments.out}: the run's first {len(files)} images and their views."]
    lines += [f"{number:>2}  {path}" for number, path in enumerate(files, start=1)]
    return Result({"images": len(files), "files": files, "out": arguments.out}, lines)


COMMANDS = [
    Command(
        "data scan",
        "check every image of a dataset, and list the unusable ones",
        _declare_scan,
        _scan,
    ),
    Command("data pack", "convert a dataset into indexed tar shards", _declare_pack, _pack),
    Command(
        "data preview", "draw some images beside their augmented views", _declare_preview, _preview
    ),
]
