"""The tuner's greedy search: try one change at a time, and keep each that makes the step faster."""

import logging
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.choices import STOCK_TORCH, Choices
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.tuning.candidates import Candidate, fallbacks
from mocofast.engine.training.tuning.trial import Trials

log = logging.getLogger(__name__)
Settings = TypeVar("Settings")

_LEAST_GAIN = 1.005


@dataclass(frozen=True)
class Verdict:
    """The outcome of trying one value for one tuning choice.

    `ms` is the time of a step, and `speedup` is relative to the best step before this trial.
    """

    choice: str
    value: object
    outcome: str  # won, lost or dropped
    ms: float | None = None
    speedup: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        detail = self.reason or f"{self.ms:,.2f} ms, {self.speedup:.3f}x"
        return f"{self.choice} = {self.value} {self.outcome}: {detail}"


class TrialFailed(Exception):
    """The error for a tuning trial that failed on any rank. All ranks raise it together."""


class Contest(ABC, Generic[Settings]):
    """The base class of a tuning search: it holds the fastest settings and each trial's verdict."""

    best: Settings
    best_ms: float

    def __init__(self, ranks: Ranks, least_gain: float) -> None:
        self._ranks, self._least_gain = ranks, least_gain
        self.verdicts: list[Verdict] = []

    @abstractmethod
    def _ms(self, settings: Settings) -> float:
        """Time a step with these settings, and return the slowest rank's milliseconds.

        The slowest rank counts, since the others would wait for it.
        """

    def _challenge(self, choice: str, value: object, changed: Settings) -> None:
        """Time the `changed` settings, record a verdict, and make them the best if they are faster.

        `choice` and `value` name the change in the verdict.
        """
        try:
            ms = self._ms(changed)
            if self.best_ms / ms >= self._least_gain:
                # The machine itself may have become faster, so the best is timed again.
                self.best_ms = min(self.best_ms, self._ms(self.best))
        except TrialFailed as failure:
            self._note(Verdict(choice, value, "dropped", reason=str(failure)))
            return
        speedup = self.best_ms / ms
        has_won = speedup >= self._least_gain
        self._note(Verdict(choice, value, "won" if has_won else "lost", ms, speedup))
        if has_won:
            self.best, self.best_ms = changed, ms

    def _note(self, verdict: Verdict) -> None:
        self.verdicts.append(verdict)
        if self._ranks.leads:
            level = logging.WARNING if verdict.outcome == "dropped" else logging.INFO
            log.log(level, f"tuning: {verdict}")


class Search(Contest[Choices]):
    """A search for the `Choices` that make the training step fastest.

    It starts from the choices of `runtime`. If those fail, it starts from plainer ones, and `note`
    says so. The constructor raises `TrialFailed` if even stock torch's step fails, because no trial
    can show anything then.
    """

    def __init__(self, config: Config, runtime: Runtime) -> None:
        super().__init__(runtime.ranks, _LEAST_GAIN)
        self.config, self.runtime, self.note = config, runtime, ""
        self._trials = Trials(self.config, self.runtime)
        self.best, self.best_ms = self._first_right_step()
        self.first_ms = self.best_ms

    def _first_right_step(self) -> tuple[Choices, float]:
        failures: list[TrialFailed] = []
        for choices in fallbacks(self.runtime.choices):
            try:
                ms = self._ms(choices)
            except TrialFailed as failure:
                failures.append(failure)
                continue
            if failures:
                problem = f"The step with {self.runtime.choices.describe()} FAILED: {failures[0]}."
                self._require_named(choices, problem)
                self.note = f"{problem} Tuning started from {choices.describe()}."
            return choices, ms
        raise failures[0]

    def _require_named(self, choices: Choices, problem: str) -> None:
        train = self.config.train
        if train.fold == "always" and choices.folded_stages != self.runtime.choices.folded_stages:
            raise UsageError(f"{problem} Use --train.fold auto to run without the fold.")
        if choices == STOCK_TORCH and (train.kernels, self.config.optim.impl) != ("auto", "auto"):
            raise UsageError(f"{problem} Use --train.kernels auto --optim.impl auto.")

    def run(self, candidates: list[Candidate], deadline: float = math.inf) -> list[Candidate]:
        """Try the candidates in order until the deadline, and return those that were not reached.

        At least one is always tried, so that each start of a run makes progress.
        """
        ranks, longest = self.runtime.ranks, 0.0
        for done, candidate in enumerate(track(candidates, "tuning", len(candidates), ranks.leads)):
            now = time.monotonic()
            if done and ranks.any(now + longest > deadline):
                return candidates[done:]
            if candidate.can_matter(self.best):
                self._challenge(*candidate, candidate.applied_to(self.best))
            longest = max(longest, time.monotonic() - now)
        return []

    def _ms(self, choices: Choices) -> float:
        own: float | str
        try:
            own = 1000 * self._trials.seconds(choices)
        except Exception as error:  # Compilers and GPUs fail in many ways. All end the trial.
            own = f"{type(error).__name__}: {error}".splitlines()[0]
        of_all_ranks = self.runtime.ranks.gather_objects(own)
        for result in of_all_ranks:
            if isinstance(result, str):
                raise TrialFailed(result)
        return max(map(float, of_all_ranks))
