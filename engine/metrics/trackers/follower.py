"""A subprocess for each tracking service, which sends it the rows of `metrics.jsonl` as they come.

A slow or failing service therefore cannot hold training up. The subprocess is started as:

python -m mocofast.engine.metrics.trackers.follower SERVICE RUN
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import cast

import yaml

from mocofast.base.files import locked
from mocofast.base.signals import leave_stop_signals_to_parent
from mocofast.engine.config import flatten
from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.trackers.discreet import DiscreetStream
from mocofast.engine.metrics.trackers.services import SERVICES
from mocofast.engine.metrics.trackers.tracker import Ending

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 20  # This is within the 30 s that torchrun and SLURM grant after a signal.
_SECONDS_BETWEEN_RESTARTS = 600
_POLL_S = 0.5


class Follower:
    """A tracker that leaves the sending of metrics to a subprocess.

    This object lives in the training process. It only starts, watches and ends the subprocess.
    """

    def __init__(self, service: str, run: Path) -> None:
        self._service, self._run = service, run.absolute()
        self._log_file = run / f"{service}.log"

    def rewind(self, rows: list[Row]) -> None:
        self._start()

    def _start(self) -> None:
        with self._log_file.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, self._service, str(self._run)],
                stdin=subprocess.PIPE,  # The pipe closes when training ends, in whatever way.
                stdout=output,
                stderr=output,
            )
        self._started, self._warned = time.monotonic(), False

    def log(self, row: Row) -> None:
        if self._process.poll() is not None:
            self._warn_once("has failed")
            if time.monotonic() - self._started > _SECONDS_BETWEEN_RESTARTS:
                self._start()

    def close(self, ending: Ending) -> None:
        try:
            self._process.communicate(ending.encode(), timeout=_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.returncode:
            self._warn_once("did not finish")

    def _warn_once(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"Logging to {self._service} {what}; see {self._log_file}. Training does not need "
                "it, and the next start of this run sends the rows that are missing."
            )


def follow(service: str, run: Path) -> None:
    leave_stop_signals_to_parent()
    sys.stdout = sys.stderr = DiscreetStream(sys.stderr)
    ended = threading.Event()
    ending: Ending = "failed"

    def watch_training() -> None:
        nonlocal ending
        # A killed job sends nothing, so the ending stays "failed".
        if word := os.read(sys.stdin.fileno(), 64):
            ending = cast(Ending, word.decode())
        ended.set()
        time.sleep(_SECONDS_TO_FINISH)
        os._exit(1)  # The follower ends itself, since a killed parent cannot end a stalled one.

    threading.Thread(target=watch_training, daemon=True).start()
    # The lock is needed because a killed job's follower may still be finishing.
    with locked(run / f".{service}.lock"), (run / "metrics.jsonl").open("rb") as rows:
        sink = SERVICES[service](run, flatten(yaml.safe_load((run / "config.yaml").read_bytes())))
        unfinished_line, is_last_round = b"", False
        while not is_last_round:
            is_last_round = ended.wait(_POLL_S)
            *lines, unfinished_line = (unfinished_line + rows.read()).split(b"\n")
            for line in lines:
                sink.send(json.loads(line))
        sink.close(ending)


if __name__ == "__main__":
    follow(sys.argv[1], Path(sys.argv[2]))
