"""Where a run starts: its pinned index, and the checkpoint that it may continue from."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mocofast.data.sources.index import Index, open_index, resolve_source
from mocofast.engine.checkpoint.files import list_checkpoints, read_checkpoint, read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import OPTIONS, Config, flatten
from mocofast.engine.console import warn as print_warning
from mocofast.engine.distributed.ranks import Ranks
from mocofast.errors import UsageError

Checkpoint = dict[str, Any]
_REMEDY = "Restore that to continue the run, or use another --out (--model.init keeps its weights)."


def identify(index: Index) -> dict[str, Any]:
    """What a checkpoint remembers of its dataset."""
    record = index.record
    return {"samples": len(index), **{k: record[k] for k in ("source", "names_digest", "probes")}}


def open_run(
    config: Config, folder: RunFolder, ranks: Ranks, warn: Callable[[str], None] = print_warning
) -> tuple[Index, Checkpoint | None]:
    checkpoint: Checkpoint | None = None

    def decide() -> Path | None:
        nonlocal checkpoint
        path, checkpoint = read_newest(folder.checkpoints, warn) or (None, None)
        if path and checkpoint is not None:
            _check_recipe(config, path, checkpoint)
            _check_dataset(config, folder, checkpoint["dataset"])
            _set_aside_newer(path)
        else:
            _refuse_foreign_weights(folder)
            require_one_batch(open_index(config.data.path), config).save(folder.index)
        return path

    path = ranks.on_leader(decide)
    if path and not ranks.leads:
        checkpoint = read_checkpoint(path, verify=False)
    ranks.require_agreement({"sees index.pt": folder.index.exists()}, "the shared run folder")
    ranks.require_agreement({"exists": Path(config.data.path).expanduser().exists()}, "the dataset")
    index = Index.load(folder.index, resolve_source(config.data.path))
    probes = {f"digest of probe file {n}": digest for n, digest in enumerate(index.probe())}
    ranks.require_agreement(probes, f"the dataset at {index.source}")
    return index, checkpoint


def require_one_batch(index: Index, config: Config) -> Index:
    if len(index) < config.train.batch_size:
        raise UsageError(
            f"{index.source} has {len(index)} images, fewer than one batch of "
            f"{config.train.batch_size}. Add images, or lower train.batch_size."
        )
    return index


def _weights_only(path: Path) -> UsageError:
    return UsageError(
        f"{path} lacks the optimizer, queue or data position that a resume needs. To start a new "
        f"run from its weights, use --model.init {path} with another --out."
    )


def _refuse_foreign_weights(folder: RunFolder) -> None:
    for pattern in ("*.pt", "*.pth", "*.tar"):
        if path := next(folder.checkpoints.glob(pattern), None):
            raise _weights_only(path)


def _check_recipe(config: Config, path: Path, checkpoint: Checkpoint) -> None:
    if not any(name.startswith("velocity.") for name in checkpoint.get("tensors", ())):
        raise _weights_only(path)
    then, now = flatten(asdict(Config().override(checkpoint["config"]))), flatten(asdict(config))
    differences = [
        f"  {key}: was {then[key]}, now {now[key]}"
        for key, spec in OPTIONS.items()
        if spec.metadata["recipe"] and then[key] != now[key]
    ]
    if differences:
        raise UsageError("\n".join([f"{config.out} has another recipe:", *differences, _REMEDY]))


def _check_dataset(config: Config, folder: RunFolder, then: dict[str, Any]) -> None:
    """At its old path a dataset may gain and lose files. At a new path it must list the same."""
    source = resolve_source(config.data.path)
    pinned = Index.load(folder.index, source) if folder.index.exists() else None
    unmoved = pinned is not None and pinned.record["source"] == str(source)
    index = pinned if pinned is not None and unmoved else open_index(source)
    difference = None
    if index.record["names_digest"] != then["names_digest"]:
        difference = f"{len(index)} images under other names"
    else:
        same = [a == b for a, b in zip(then["probes"], index.probe(), strict=True) if a and b]
        if 2 * sum(same) < len(same):
            difference = f"other content in {same.count(False)} of {len(same)} sampled files"
    if difference:
        raise UsageError(
            f"{config.out} has another dataset:\n  was {then['source']}: {then['samples']} images"
            f"\n  now {source}: {difference}\n{_REMEDY}"
        )
    if not unmoved:
        index.record["source"] = str(source)
        index.save(folder.index)


def _set_aside_newer(whole: Path) -> None:
    """Damaged checkpoints must not count among the newest that are kept."""
    newest_first = list_checkpoints(whole.parent)
    for damaged in newest_first[: newest_first.index(whole)]:
        damaged.rename(damaged.with_suffix(".damaged"))
