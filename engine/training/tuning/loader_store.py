"""Storing the backend and DALI settings chosen for the loader on a GPU.

They are kept in the run folder for a resume, and DALI's settings also in a cache for new runs.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from mocofast.base.files import atomic_write, cache_folder
from mocofast.data.backends.choice import DecoderSettings, LoaderSettings
from mocofast.data.config import BackendName
from mocofast.data.parallel.workers import available_cores
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.runtime.hardware import describe_device
from mocofast.engine.runtime.plan import Runtime

# A file that is missing or damaged costs only the time to choose again.
_UNREADABLE = OSError, ValueError, KeyError, TypeError


class LoaderChoices(NamedTuple):
    backend: BackendName
    decoder: DecoderSettings


class DecoderSearch(NamedTuple):
    best: DecoderSettings
    tried: int = 0  # How many candidates were tried, in order. The next new run tries the rest.


class LoaderStore:
    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self._device = describe_device(runtime.device)
        self._run_file = RunFolder(config.out).loader

    def of_run(self) -> LoaderChoices | None:
        """Return the loader's backend and decoder settings that this run used before it resumed.

        Return None if there is no readable record, or if it is for another kind of device.
        """
        with suppress(*_UNREADABLE):
            content = json.loads(self._run_file.read_bytes())
            if content["device"] == self._device:
                return LoaderChoices(content["backend"], DecoderSettings(**content["decoder"]))
        return None

    def keep_for_run(self, settings: LoaderSettings) -> None:
        """Save the loader's backend and decoder settings in the run folder, for a resume.

        On a CPU they are saved only for DALI: `auto` always gives the same backend there, and no
        other backend has settings.
        """
        if self._runtime.device.type == "cuda" or settings.backend == "dali":
            content = {"backend": settings.backend, "decoder": asdict(settings.decoder)}
            _write(self._run_file, {"device": self._device, **content})

    def cached_search(self, image_pixels: float) -> DecoderSearch | None:
        with suppress(*_UNREADABLE):
            content = json.loads(self.cache_file(image_pixels).read_bytes())
            return DecoderSearch(DecoderSettings(**content["decoder"]), int(content["tried"]))
        return None

    def cache(self, image_pixels: float, search: DecoderSearch) -> None:
        content = {"decoder": asdict(search.best), "tried": search.tried}
        _write(self.cache_file(image_pixels), content)

    def cache_file(self, image_pixels: float) -> Path:
        """Return the path of the cache file for the result of tuning DALI in this set-up.

        The name is a hash of the device, the number of cores, DALI's version, the step's model and
        shapes, and the images' pixel count to within a factor of two.
        """
        config, ranks = self._config, self._runtime.ranks.size
        setting = [
            *(self._device, available_cores(), import_module("nvidia.dali").__version__),
            *(config.model.arch, config.moco.mechanism, config.train.batch_size // ranks),
            *(config.view_sizes, int(image_pixels).bit_length()),
        ]
        digest = hashlib.sha256(json.dumps(setting).encode()).hexdigest()
        return cache_folder() / f"decoder-{digest[:32]}.json"


def _write(file: Path, content: dict[str, Any]) -> None:
    with atomic_write(file) as stream:
        stream.write(json.dumps(content, indent=1).encode())
