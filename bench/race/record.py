"""A race's record, `race.json`: the timings and scores so far. Continuing the race adds to it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.base.files import atomic_write
from mocofast.bench.race.standings import Finish


@dataclass
class Record:
    course: dict[str, Any]  # The settings and hardware that all runs must share to be comparable.
    seconds_an_epoch: dict[str, float] = field(default_factory=dict)  # By recipe.
    # The seconds of a cached teacher's pass, by recipe. Each of the recipe's runs is charged in
    # full.
    teacher_seconds: dict[str, float] = field(default_factory=dict)
    finishes: dict[str, Finish] = field(default_factory=dict)  # By the name of the run's folder.
    precision: str = ""  # The precision that all runs in this record train in.
    untrained: Finish | None = None  # The scores of the starting weights, from the latest call.

    def seconds_of(self, recipe: str, epochs: float) -> float:
        """Return the projected seconds of `epochs` of a recipe, including its teacher's pass."""
        return self.teacher_seconds.get(recipe, 0.0) + epochs * self.seconds_an_epoch[recipe]

    def counts(self, finish: Finish) -> bool:
        """Return whether a run's result can be compared with the race's other results.

        It can if it was scored in the same way as the untrained network last was, or if the run
        diverged and so has no score.
        """
        scoring = self.untrained.scoring if self.untrained else None
        return finish.knn is None or finish.scoring == scoring

    @property
    def standing(self) -> dict[str, Finish]:
        """The results that can be compared with each other, by the name of the run's folder."""
        return {name: finish for name, finish in self.finishes.items() if self.counts(finish)}

    @classmethod
    def read(cls, file: Path, course: dict[str, Any]) -> "Record":
        course = json.loads(json.dumps(course))  # This turns tuples into lists, as in the file.
        if not file.exists():
            return cls(course)
        try:
            stored = json.loads(file.read_bytes())
            record = cls(**stored)
            record.finishes = {name: Finish(**row) for name, row in stored["finishes"].items()}
            record.untrained = Finish(**stored["untrained"]) if record.untrained else None
            changed = [k for k in record.course | course if record.course.get(k) != course.get(k)]
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise UsageError(f"{file} is no race's record. Use another --out.") from error
        if changed:
            raise UsageError(
                f"{file.parent} holds a race with other settings:",
                *(
                    f"  {key}: was {record.course.get(key)}, now {course.get(key)}"
                    for key in changed
                ),
                "Restore them to add to that race, or use another --out.",
            )
        return record

    def write(self, file: Path) -> None:
        finishes = {name: finish._asdict() for name, finish in self.finishes.items()}
        rows = {"finishes": finishes, "untrained": self.untrained and self.untrained._asdict()}
        with atomic_write(file) as stream:
            stream.write(json.dumps(asdict(self) | rows, indent=1).encode())
