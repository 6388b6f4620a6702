"""Trying one change at a time, and keeping each that makes the step faster on all ranks."""

import logging
import math
import time
from dataclasses import dataclass, field

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.runtime.choices import STOCK_TORCH, Choices
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.tuning.candidates import Candidate, fallbacks
from mocofast.engine.training.tuning.trial import Trials

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.005


@dataclass(frozen=True)
class Verdict:
    """`speedup` is against the best step before this candidate."""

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
    """On at least one rank. All ranks raise it together."""


@dataclass
class Search:
    """It starts from the choices of `runtime`, or from plainer ones if those fail, as `note` says.

    It raises `TrialFailed` if even stock torch's step does: then a trial can show nothing.
    """

    config: Config
    runtime: Runtime
    verdicts: list[Verdict] = field(default_factory=list)
    note: str = ""

    def __post_init__(self) -> None:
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
        """Returns those that there was no time for. One is always tried, so later starts get on."""
        ranks, longest = self.runtime.ranks, 0.0
        for done, candidate in enumerate(track(candidates, "tuning", len(candidates), ranks.leads)):
            now = time.monotonic()
            if done and ranks.any(now + longest > deadline):
                return candidates[done:]
            if candidate.can_matter(self.best):
                verdict = self._judge(candidate)
                self.verdicts.append(verdict)
                if ranks.leads:
                    level = logging.WARNING if verdict.outcome == "dropped" else logging.INFO
                    log.log(level, f"tuning: {verdict}")
            longest = max(longest, time.monotonic() - now)
        return []

    def _judge(self, candidate: Candidate) -> Verdict:
        choices = candidate.applied_to(self.best)
        try:
            ms = self._ms(choices)
            if self.best_ms / ms >= _LEAST_GAIN:
                # The device itself may have become faster, so the best gets a second turn.
                self.best_ms = min(self.best_ms, self._ms(self.best))
        except TrialFailed as failure:
            return Verdict(*candidate, outcome="dropped", reason=str(failure))
        speedup = self.best_ms / ms
        if speedup < _LEAST_GAIN:
            return Verdict(*candidate, outcome="lost", ms=ms, speedup=speedup)
        self.best, self.best_ms = choices, ms
        return Verdict(*candidate, outcome="won", ms=ms, speedup=speedup)

    def _ms(self, choices: Choices) -> float:
        """The slowest rank's, since the others would wait for it."""
        own: float | str
        try:
            own = 1000 * self._trials.seconds(choices)
        except Exception as error:  # Compilers and cards fail in many ways, with one remedy.
            own = f"{type(error).__name__}: {error}".splitlines()[0]
        of_all_ranks = self.runtime.ranks.gather_objects(own)
        for result in of_all_ranks:
            if isinstance(result, str):
                raise TrialFailed(result)
        return max(map(float, of_all_ranks))
