"""The interface that an experiment tracker must implement to receive a run's metrics."""

from typing import Literal, Protocol

from mocofast.engine.metrics.json_lines import Row

Ending = Literal["finished", "interrupted", "failed"]


class Tracker(Protocol):
    def rewind(self, rows: list[Row]) -> None:
        """Start the tracker, given all `rows` up to the checkpoint that the run continues from.

        This is called before any other method.
        """

    def log(self, row: Row) -> None: ...

    def close(self, ending: Ending) -> None: ...


def scalars(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and value is not None}
