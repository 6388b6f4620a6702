"""Measure the memory and time needed to index millions of images and take a first training step.

    python -m mocofast.bench.index_scale --kind shards --millions 1 10

Each dataset is made of links to one folder, or one tar, of a thousand small JPEGs with random
names. So it takes almost no disk space, and storage is never the bottleneck, yet every name has to
be listed.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import resource
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mocofast
from mocofast.data.index.cache import open_index
from mocofast.data.tools.synthetic import write_patterns

_IMAGES = 1000
_ONE_SMALL_STEP = {
    "model.arch": "resnet18",
    "data": {"image_size": 32, "workers": 0},
    "moco": {"queue_size": 64, "bn_group_size": 8},
    "train": {"batch_size": 16, "precision": "fp32", "stop_at_step": 1},
}


def write_dataset(scratch: Path, kind: str, names: int) -> Path:
    """Build a dataset of `names` images out of symbolic links under `scratch`, and return its path.

    `kind` is "folder", "list" or "shards".
    """
    rng, originals, data = random.Random(0), scratch / "originals", scratch / "data"
    originals.mkdir()
    data.mkdir()
    for file in sorted(write_patterns(scratch / "patterns", _IMAGES, (32, 32), 0).rglob("*.jpg")):
        file.rename(originals / f"{rng.getrandbits(64):016x}.jpg")
    files = sorted(os.listdir(originals))
    with tarfile.open(scratch / "originals.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(originals, ".")

    copies = [f"{number:06d}" for number in range(names // _IMAGES)]
    for copy in copies:
        if kind == "shards":
            (data / f"{copy}.tar").symlink_to(scratch / "originals.tar")
        else:
            (data / copy).symlink_to(originals)
    source = data / "list.csv" if kind == "list" else data
    if kind == "list":
        with source.open("w") as table:
            table.write("path,label\n")
            for copy in copies:
                table.writelines(f"{copy}/{file},{label}\n" for label, file in enumerate(files))
    for path in (data, source, originals, scratch / "originals.tar"):
        os.utime(path, (0, 0))  # The index of a dataset that has only just changed is not cached.
    return source


def _usage() -> tuple[float, float, float]:
    """Return the wall clock, the CPU time so far, and the peak memory of any one process.

    Both times are in seconds, and the memory is in MB. The last two include child processes.
    """
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in both)
    return time.perf_counter(), cpu_seconds, max(usage.ru_maxrss for usage in both) * 1024 / 1e6


def measure(source: Path, scratch: Path) -> dict[str, float]:
    """Index `source` and train one step on it. Return the time and peak memory of both stages.

    Call this in a fresh process, since a process's peak memory cannot be reset.
    """
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    logging.getLogger("mocofast").setLevel(logging.ERROR)
    config = mocofast.Config().override({**_ONE_SMALL_STEP, "data.path": source})
    start, cpu_at_start, _ = _usage()
    names = len(open_index(source))
    indexed, cpu_when_indexed, indexing_peak = _usage()
    mocofast.pretrain(config.override({"out": scratch / "run"}))
    stepped, _, peak = _usage()
    return {
        "names": names,
        "indexing_s": indexed - start,
        "indexing_cpu_s": cpu_when_indexed - cpu_at_start,
        "indexing_peak_mb": indexing_peak,
        "first_step_s": stepped - indexed,
        "peak_mb": peak,
        "index_mb": (scratch / "run/index.pt").stat().st_size / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=("folder", "list", "shards"), default="folder")
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    for millions in arguments.millions:
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            source = write_dataset(Path(scratch), arguments.kind, round(millions * 1e6))
            row = process.submit(measure, source, Path(scratch)).result()
        rounded = {name: round(value, 1) for name, value in row.items()}
        print(json.dumps({"kind": arguments.kind, **rounded}), flush=True)


if __name__ == "__main__":
    main()
