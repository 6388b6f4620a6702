"""Saving a classifier's unfinished training, so that running the same command continues it."""

import hashlib
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from mocofast.base.files import atomic_write, cache_folder
from mocofast.engine.checkpoint.files import DamagedCheckpoint, read_checkpoint
from mocofast.engine.distributed.ranks import Ranks

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300


class ResumeFile:
    """A file in the cache folder that holds the state of a classifier's unfinished training.

    Its name is a digest of `settings` and `tensors`, which must cover all that the result depends
    on, so that no different job finds it.
    """

    def __init__(self, settings: object, tensors: Iterable[Tensor], ranks: Ranks) -> None:
        digest = hashlib.sha256(repr(settings).encode())
        for tensor in tensors:
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        self._file = cache_folder() / f"classifier-{digest.hexdigest()[:32]}.pt"
        self._ranks, self._saved_at = ranks, time.monotonic()
        self.failure = ""  # The error message of the last save, or "" if it succeeded.

    def load(self) -> dict[str, Any] | None:
        return self._ranks.on_leader(self._read)

    def _read(self) -> dict[str, Any] | None:
        if not self._file.exists():
            return None
        try:
            state = read_checkpoint(self._file)
        except DamagedCheckpoint as damage:
            log.warning(f"{damage} Starting anew.")
            return None
        log.info(f"Continuing after step {state['step']:,}, from {self._file}.")
        return state

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def save(self, state: dict[str, Any]) -> None:
        """Write `state` to the file on rank 0. A failure only logs a warning and sets `failure`.

        The job's result does not need this file, so a full cache must not end the job.
        """
        self._saved_at, self.failure = time.monotonic(), ""
        if not self._ranks.leads:
            return
        try:
            with atomic_write(self._file) as file:
                torch.save(state, file)
        except OSError as error:
            self.failure = (
                f"Cannot save the classifier's state in {self._file.parent}: {error.strerror}. "
                "Make room there, or set XDG_CACHE_HOME."
            )
            log.warning(self.failure)

    def forget(self) -> None:
        if self._ranks.leads:
            with suppress(OSError):
                self._file.unlink()
