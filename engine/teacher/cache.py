"""The on-disk cache of a teacher's features, which later runs on the same dataset reuse.

There is one file for each teacher and dataset. A run also links or copies it into its own folder.
"""

import hashlib
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import torch

from mocofast.base.errors import UsageError
from mocofast.base.files import PARTIAL_SUFFIX, cache_folder, locked
from mocofast.base.outputs import local_path
from mocofast.base.signals import ShouldStop, Stopped
from mocofast.data.randomness import Ints
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.models.fixed_input import outputs_agree
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.loading import teacher_of
from mocofast.engine.teacher.target_file import TargetFile, explaining_write_errors

log = logging.getLogger(__name__)

# Increase this number whenever a change to the code would give other records for the same teacher
# and images.
_FORMAT = 1
_SECONDS_BETWEEN_ATTEMPTS = 0.5


@contextmanager
def cached_targets(
    source: Source, config: Config, runtime: Runtime, should_stop: ShouldStop
) -> Iterator[TargetFile | None]:
    """Lock and yield the cache file of the teacher's features for this dataset.

    A missing file is created. All ranks must call this, and those other than rank 0 get None. Other
    jobs that need the same file wait until the block ends.
    """
    file: TargetFile | None = None

    @explaining_write_errors()
    def take() -> None:
        nonlocal file
        path = _path(source, config, runtime)
        _lock(path, held, should_stop)
        file = _opened(path, len(source), teacher_of(config).output)

    with ExitStack() as held:
        runtime.ranks.on_leader(take)
        yield file


def count_uncached(
    source: Source, config: Config, runtime: Runtime, ids: Ints | None = None
) -> int:
    """Return how many images have no features in the teacher's cache.

    Only the images `ids` are counted, or by default all. An image that has changed since it was
    cached is not counted, because only decoding it would show that.
    """
    file = _matching(_path(source, config, runtime), len(source), teacher_of(config).output)
    return (len(source) if ids is None else len(ids)) - (file.count_filled(ids) if file else 0)


def _lock(path: Path, held: ExitStack, should_stop: ShouldStop) -> None:
    message = f"Waiting for another job, which is filling {path}."
    for attempt in count():
        with suppress(UsageError):
            return held.enter_context(locked(path.with_suffix(".lock"), if_busy=message))
        if attempt == 0:
            log.info(message)
        if should_stop():
            raise Stopped
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _opened(path: Path, images: int, output: torch.Tensor) -> TargetFile:
    """Open the cache file at `path`, or create an empty one if it is missing or does not match.

    `output` is the teacher's output for a fixed input. A file that stores a different one was
    computed by other code, and is replaced.
    """
    for leftover in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
        leftover.unlink()
    return _matching(path, images, output) or TargetFile.create(path, images, output.numpy())


def _matching(path: Path, images: int, output: torch.Tensor) -> TargetFile | None:
    found = TargetFile.find(path, images, len(output))
    return found if found and outputs_agree(output, torch.from_numpy(found.fixed_output)) else None


def _path(source: Source, config: Config, runtime: Runtime) -> Path:
    """Return the path of the cache file for this teacher and dataset.

    Its name is a hash of the images' names, the decoding settings, the teacher and the precision.
    The images' content is not part of it.
    """
    teacher, data, named = teacher_of(config), config.data, config.model.teacher_cache
    decoding = data.channels, data.value_range, data.tiff_channels
    network = teacher.digest, teacher.size, teacher.normalisation(config), runtime.dtype
    identity = repr((_FORMAT, source.fingerprint["names_digest"], decoding, network))
    folder = local_path(named, "--model.teacher_cache") if named else cache_folder() / "targets"
    return folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"
