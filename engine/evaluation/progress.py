"""A classifier's unfinished training, kept so that the same command continues it."""

import hashlib
import logging
import time
from typing import Any

import torch
from torch import nn

from mocofast.engine.checkpoint.files import DamagedCheckpoint, read_checkpoint
from mocofast.engine.distributed.ranks import Ranks
from mocofast.files import atomic_write, cache_folder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300


class Progress:
    """The file is named by a digest of the `job` and its starting `model`, so no other finds it."""

    def __init__(self, model: nn.Module, job: object, ranks: Ranks) -> None:
        digest = hashlib.sha256(repr(job).encode())
        for tensor in model.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        self._file = cache_folder() / f"classifier-{digest.hexdigest()[:32]}.pt"
        self._ranks, self._saved_at = ranks, time.monotonic()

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
        self._saved_at = time.monotonic()
        if self._ranks.leads:
            with atomic_write(self._file) as file:
                torch.save(state, file)

    def forget(self) -> None:
        if self._ranks.leads:
            self._file.unlink(missing_ok=True)
