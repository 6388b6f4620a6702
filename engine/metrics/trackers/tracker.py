"""What the run's log needs from a tracker."""

from typing import Literal, Protocol

from mocofast.engine.metrics.json_lines import Row

Ending = Literal["finished", "interrupted", "failed"]


class Tracker(Protocol):
    def rewind(self, rows: list[Row]) -> None:
        """Called first, with all rows up to the checkpoint that the run continues from."""

    def log(self, row: Row) -> None: ...

    def close(self, ending: Ending) -> None: ...


def scalars(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and value is not None}
