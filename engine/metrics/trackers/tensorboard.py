"""The tracker that writes a run's metrics as TensorBoard event files, in the run folder."""

from pathlib import Path

from torch.utils.tensorboard.writer import SummaryWriter

from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.trackers.tracker import Ending, scalars

_SUFFIX = ".mocofast"


class TensorBoard:
    def __init__(self, run: Path) -> None:
        self._folder = run / "tensorboard"

    def rewind(self, rows: list[Row]) -> None:
        for earlier in self._folder.glob(f"events.out.tfevents*{_SUFFIX}"):
            earlier.unlink()
        self._writer = SummaryWriter(str(self._folder), filename_suffix=_SUFFIX, flush_secs=10)
        for row in rows:
            self.log(row)

    def log(self, row: Row) -> None:
        for name, value in scalars(row).items():
            self._writer.add_scalar(name, value, row["step"])

    def close(self, ending: Ending) -> None:
        self._writer.close()
