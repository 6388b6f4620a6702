"""data scan, data pack and data preview."""

import logging
import math
from pathlib import Path

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import Command, Result, interpret_if_asked, table
from mocofast.data.config import DataConfig
from mocofast.errors import UsageError
from mocofast.files import atomic_write

log = logging.getLogger(__name__)
_PREVIEWED = 12


def _declare_source(parser: Parser) -> None:
    parser.add_argument("path", type=str, help="a folder of images or tar shards, or a list file")
    parser.add_argument("--workers", type=int | None, help="processes; by default, one a core")


def _workers(arguments: Namespace) -> int:
    from mocofast.data.workers import available_cores

    wanted = DataConfig(workers=arguments.workers).workers
    return available_cores() if wanted is None else wanted


def _declare_scan(parser: Parser) -> None:
    _declare_source(parser)
    limit = DataConfig().max_pixels
    parser.add_argument("--max_pixels", type=int, default=limit, help="larger images are unusable")


def _scan(arguments: Namespace) -> Result:
    from mocofast.data.sources.index import open_index
    from mocofast.data.tools.scan import scan, summarise
    from mocofast.engine.console import track

    index = open_index(arguments.path)
    results = scan(index, arguments.max_pixels, _workers(arguments))
    found = summarise(track(results, "scanning", len(index)))
    found["classes"] = len(index.classes)
    counts = {
        "usable": found["usable"],
        "unusable": len(found["unusable"]),
        "classes": found["classes"],
    }
    lines = [table((counts | found["formats"] | found["sizes"]).items())]
    lines += [f"{each['path']}: {each['reason']}" for each in found["unusable"]]
    return Result(found, "\n".join(lines))


def _declare_pack(parser: Parser) -> None:
    _declare_source(parser)
    parser.add_argument("--out", type=str, required=True, help="a new folder")
    parser.add_argument("--shard_size", type=int, default=4096, help="images in a shard")
    parser.add_argument("--max_side", type=int | None, help="shrink larger images to this, as JPEG")


def _pack(arguments: Namespace) -> Result:
    from mocofast.data.sources.index import open_index
    from mocofast.data.tools.pack import pack
    from mocofast.engine.console import track

    index, size = open_index(arguments.path), arguments.shard_size
    writing = pack(index, Path(arguments.out), size, arguments.max_side, _workers(arguments))
    shards = len(list(track(writing, "packing", total=math.ceil(len(index) / max(1, size)))))
    text = f"Packed {len(index):,} files into {shards} shards in {arguments.out}."
    return Result({"images": len(index), "shards": shards, "out": arguments.out}, text)


def _preview(arguments: Namespace) -> Result:
    config = arguments.config
    if not arguments.out.lower().endswith(".png"):
        raise UsageError("Set --out to the .png file that the sheet goes to.")
    interpret_if_asked(config)
    from mocofast.data.sources.index import open_index
    from mocofast.data.tools.preview import preview_sheet
    from mocofast.engine.console import announce
    from mocofast.engine.distributed.ranks import Ranks, local_device
    from mocofast.engine.inputs import make_loader, make_sampler
    from mocofast.engine.runtime.plan import loader_runtime

    index, ranks = open_index(config.data.path), Ranks(local_device())
    sampler = make_sampler(config, len(index), ranks, batch_size=min(_PREVIEWED, len(index)))
    # No model runs, so the precision that the config asks for does not matter.
    runtime = loader_runtime(config.override({"train.precision": "fp32"}), ranks)
    loader = make_loader(index, config.data, runtime)
    announce({"loader": loader.settings.describe()}, loader.settings.notes)
    sheet, unusable = preview_sheet(loader, sampler.plan(0))
    for _, path, reason in dict.fromkeys(unusable):
        log.warning(f"{path} is unusable ({reason}). Its stand-in is shown.")
    with atomic_write(Path(arguments.out)) as file:
        sheet.save(file, "PNG")
    text = f"Wrote {arguments.out}: the run's first {sampler.batch_size} images and their views."
    return Result({"images": sampler.batch_size, "out": arguments.out}, text)


COMMANDS = [
    Command("data scan", "check every image", _declare_scan, _scan),
    Command("data pack", "write indexed tar shards", _declare_pack, _pack),
    Command(
        "data preview",
        "draw images beside their two views",
        lambda parser: parser.add_pretrain_options(out="a .png file"),
        _preview,
    ),
]
