"""Storing the tuner's choices: in a cache for new runs, and in the run folder for a resume."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from mocofast.base.files import atomic_write, cache_folder
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, flatten
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.hardware import describe_device
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.tuning.candidates import Candidate

# A stored choice is valid only for the same values of these config keys. They determine the step's
# shapes, and the implementations that a user may ask for.
_SETTING_KEYS = (
    *("data.image_size", "model.arch", "model.stem", "model.head"),
    *("moco.mechanism", "moco.queue_size", "moco.dim", "moco.symmetric", "moco.bn_group_size"),
    *("model.head_width", "model.drop_path", "model.freeze_bn", "train.micro_batch_size"),
    *("optim.name", "optim.impl", "train.kernels", "train.fold"),
)
# These keys count only if their value differs from the one here, so that a stored run that lacks
# them still finds its choices.
_LATER_KEYS = {"data.channels": 3, "data.group_column": "", "model.teacher_size": None}


class Stored(NamedTuple):
    choices: Choices
    # The candidates that the search had no time for. The next new run tries them.
    untried: tuple[Candidate, ...] = ()


class ChoiceStore:
    """Reads and writes the tuner's choices for one combination of device, precision and config.

    The run folder's copy stays valid when torch, Triton or cuDNN is upgraded. The cache's does not.
    """

    def __init__(self, config: Config, runtime: Runtime) -> None:
        values = flatten(asdict(config))
        self._setting = {
            "device": describe_device(runtime.device),
            "dtype": str(runtime.dtype),
            "cuda_graph": runtime.cuda_graph,
            "images_per_rank": config.train.batch_size // runtime.ranks.size,
            **{key: values[key] for key in _SETTING_KEYS},
            "data.image_size": config.view_size,
        }
        self._setting |= {
            key: values[key] for key, usual in _LATER_KEYS.items() if values[key] != usual
        }
        versions = torch.__version__, triton.__version__, torch.backends.cudnn.version()
        digest = hashlib.sha256(json.dumps([self._setting, versions]).encode()).hexdigest()
        self.cache_file = cache_folder() / f"choices-{digest[:32]}.json"
        self._run_file = RunFolder(config.out).choices
        if config.view_size != config.data.image_size:
            self._run_file = self._run_file.with_stem(f"choices-{config.view_size}px")

    def find(self) -> Stored | None:
        return self._read(self._run_file) or self._read(self.cache_file)

    def keep_for_run(self, choices: Choices) -> None:
        """Save the choices in the run folder, for a resume.

        No untried candidates are saved, since a resumed run must compute exactly as it began.
        """
        self._write(self._run_file, Stored(choices))

    def cache(self, choices: Choices, untried: Sequence[Candidate] = ()) -> None:
        self._write(self.cache_file, Stored(choices, tuple(untried)))

    def _read(self, file: Path) -> Stored | None:
        """Return the choices in `file`, or None if it is missing, damaged or for another set-up.

        Such a file is not an error, since it costs only the time to tune again.
        """
        try:
            content: dict[str, Any] = json.loads(file.read_bytes())
            # Stored runs may have `fold_tiles`, which is not a choice: the shapes decide it.
            content["choices"].pop("fold_tiles", None)
            choices = Choices(**content["choices"])
            untried = tuple(Candidate(*pair) for pair in content.get("untried", ()))
            for candidate in untried:
                candidate.applied_to(choices)  # This raises if the candidate is not a valid choice.
            return Stored(choices, untried) if content["setting"] == self._setting else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _write(self, file: Path, stored: Stored) -> None:
        content = {"choices": asdict(stored.choices), "untried": stored.untried}
        with atomic_write(file) as stream:
            stream.write(json.dumps({"setting": self._setting, **content}, indent=1).encode())
