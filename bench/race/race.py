"""Running a race, which trains several recipes for equal budgets of time and scores each run.

Each run is an ordinary pretraining run, whose whole learning-rate schedule is fitted to its budget.
"""

import logging
import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.base.files import locked
from mocofast.base.outputs import Output, local_path
from mocofast.base.signals import ShouldStop, Stopped, stop_requests
from mocofast.bench.race.record import Record
from mocofast.bench.race.report import write_report
from mocofast.bench.race.scoring import Scorer
from mocofast.bench.race.standings import Finish
from mocofast.bench.race.teachers import seconds_of_teacher_pass, with_teacher_if_used
from mocofast.data.index.cache import open_index
from mocofast.data.source import Source
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import DATASET_KEYS, OPTIONS, Config, flatten
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.metrics.json_lines import read_rows
from mocofast.engine.runtime.hardware import Hardware, describe_device
from mocofast.engine.runtime.plan import DTYPES, choose_dtype
from mocofast.engine.teacher.loading import teacher_of
from mocofast.engine.training.loop import Diverged
from mocofast.engine.training.planning.budget import with_length
from mocofast.engine.training.planning.pace import Pace
from mocofast.engine.training.resume import require_one_batch
from mocofast.engine.training.settings import Request
from mocofast.engine.training.trainer import pretrain_until_signalled

log = logging.getLogger(__name__)

# Every recipe takes these from the candidate, so that all train one network on the same pixels.
_SHARED_KEYS = ("model.arch", "model.stem", "data.image_size")
_OF_AN_ENTRY = (
    *("optim.lr", "optim.scale_lr", "optim.schedule", "train.epochs"),
    *("optim.warmup_epochs", "optim.head_only_epochs"),
)
_NO_MONITOR = {"monitor.train": "", "monitor.val": ""}
_DEFAULT_MINUTES = (2, 6, 18)


@dataclass(frozen=True, kw_only=True)
class Race:
    # The config whose preset is compared with the other recipes. The keys that the user set in it
    # apply to all recipes.
    candidate: Config
    recipes: list[str]
    minutes: list[float]
    lr_scales: list[float]
    seeds: list[int]
    linear: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not (self.candidate.out and self.candidate.data.path):
            raise UsageError("A race needs --data.path, and --out for its runs.")
        if not all(0 < number < math.inf for number in (*self.minutes, *self.lr_scales)):
            raise UsageError("--minutes and --lr_scales must be positive numbers.")
        if self.minutes and "train.epochs" in self.candidate.named:
            raise UsageError("Give a race's length as --minutes or as train.epochs, not as both.")
        if self.candidate.train.minutes:
            raise UsageError("A race takes its budgets as --minutes, not as train.minutes.")
        if self.candidate.train.stop_at_step is not None:
            raise UsageError(
                "A race's runs go to their ends. Use --minutes for train.stop_at_step."
            )
        if self.linear and not self.candidate.monitor.val:
            raise UsageError("--linear needs labelled images: set monitor.train and monitor.val.")
        methods = (self.candidate.with_preset(name).moco.method for name in self.recipes)
        if self.candidate.model.teacher and not any(method.teacher for method in methods):
            raise UsageError("None of the --recipes uses model.teacher. Add distill to them.")
        for seed in self.seeds:
            # This refuses an invalid seed before any training.
            self.candidate.override({"train.seed": seed})

    def run(self) -> tuple[Record, Path]:
        """Train and score all runs, write the report, and return the record and the report's path.

        A stop request raises `Stopped`. Calling this again then continues the race.
        """
        config, folder = self.candidate, local_path(self.candidate.out)
        report = Output(folder / "report.html", "a report", self.overwrite, [config.model.init])
        with stop_requests() as should_stop, join_ranks(config.train.timeout_s) as ranks:
            ranks.on_leader(partial(self._check_datasets, report))
            with ExitStack() as held:
                ranks.on_leader(partial(_lock, folder, held))
                record = self._run_all(folder, ranks, should_stop)
                ranks.on_leader(partial(write_report, record, config.preset_name, report))
        return record, folder / "report.html"

    def _check_datasets(self, report: Output) -> None:
        """Refuse datasets with no classes to score by, before hours are spent on training.

        Also refuse a report that would overwrite one of the dataset's files.
        """
        data, monitor = self.candidate.data, self.candidate.monitor
        report.protect(open_index(data.path, data).files())
        for path in (monitor.train, monitor.val) if monitor.val else (data.path,):
            index = open_index(path, data)
            if len(index.labels.classes) < 2:
                raise UsageError(
                    f"{index.location} has no classes, and a race is scored by accuracy. Give "
                    "labelled images as monitor.train and monitor.val."
                )

    def _course(self, ranks: Ranks) -> dict[str, Any]:
        candidate = with_teacher_if_used(self.candidate)
        values = flatten(_as_new_run(candidate, ranks).draft.stored())
        values["model.teacher_size"] = self.candidate.model.teacher_size
        named = self.candidate.named.keys() - {"out", "train.epochs", "train.seed"}
        of_recipe = sorted(key for key in named if OPTIONS[key].metadata["recipe"])
        keys = *DATASET_KEYS, "data.label_column", "model.init", *_SHARED_KEYS, *of_recipe
        device = f"{ranks.size} x {describe_device(ranks.device)}"
        course = {"device": device, **{key: values[key] for key in keys}}
        if self.candidate.model.teacher:
            course["teacher"] = ranks.on_leader(lambda: teacher_of(self.candidate).digest[:16])
        return course

    def _budgets(self, record: Record) -> list[float]:
        if self.minutes or "train.epochs" not in self.candidate.named:
            return sorted(self.minutes or _DEFAULT_MINUTES)
        epochs = self.candidate.train.epochs
        longest = max(record.seconds_of(name, epochs) for name in self.recipes) / 60
        return [float(f"{longest / times:.3g}") for times in (9, 3, 1)]

    def _open_record(
        self, folder: Path, course: dict[str, Any], ranks: Ranks
    ) -> tuple[Record, str]:
        """Return the race's record for the candidate's precision, and its file names' suffix.

        A precision changes both a run's time and its weights, so each precision has its own runs.
        """

        def precision_of(config: Config) -> str:
            asked = self.candidate.override({"train.precision": config.train.precision})
            dtype = choose_dtype(asked, Hardware.of(ranks.device), notes=[])
            return next(name for name, each in DTYPES.items() if each == dtype)

        first, precision = Record.read(folder / "race.json", course), precision_of(self.candidate)
        if not first.precision:  # The record is new, or only its runs' configs store the precision.
            runs = (RunFolder(folder / name).stored_config() for name in first.finishes)
            first.precision = precision_of(next(filter(None, runs), self.candidate))
        if first.precision == precision:
            return first, ""
        log.info(f"The runs in {first.precision} are left out, since this race is in {precision}.")
        record = Record.read(folder / f"race-{precision}.json", course)
        return replace(record, precision=precision), f"-{precision}"

    def _run_all(self, folder: Path, ranks: Ranks, should_stop: ShouldStop) -> Record:
        source = open_index(self.candidate.data.path, self.candidate.data)
        course = self._course(ranks)
        record, suffix = ranks.on_leader(partial(self._open_record, folder, course, ranks))
        save = partial(ranks.on_leader, partial(record.write, folder / f"race{suffix}.json"))
        # The monitor's images score each run once it has ended, and so cost it no time.
        common = {key: record.course[key] for key in _SHARED_KEYS} | _NO_MONITOR
        recipes = {name: self.candidate.with_preset(name).override(common) for name in self.recipes}
        recipes = {name: with_teacher_if_used(config) for name, config in recipes.items()}
        resolved = {name: _as_new_run(config, ranks).resolve() for name, config in recipes.items()}
        for name, config in resolved.items():
            require_one_batch(source, config)
            if name not in record.seconds_an_epoch:
                log.info(f"Timing {name}.")
                record.seconds_an_epoch[name] = seconds_an_epoch(config, source, ranks)
                save()
            if config.model.teacher:
                seconds = seconds_of_teacher_pass(config, source, ranks, should_stop)
                record.teacher_seconds[name] = seconds
                save()

        scorer = Scorer(self.candidate, source, ranks, should_stop)
        start = {"train.epochs": 1, "train.seed": 0, "train.stop_at_step": 0, "log.to": ()}
        start_folder = folder / f"{self.candidate.preset_name}-untrained{suffix}"
        untrained = with_teacher_if_used(self.candidate).override(
            common | start | {"out": start_folder}
        )
        record.untrained = self._untrained(untrained, record, scorer)
        save()
        for name, finish in record.finishes.items():
            if not record.counts(finish) and _is_finished(folder / name, ranks):
                log.info(f"Scoring {name} again, since the images or the scoring have changed.")
                record.finishes[name] = self._scored(finish, folder / name, record, scorer)
                save()

        # The shortest runs come first, so that there are early results to look at.
        settings = product(self._budgets(record), self.seeds, self.lr_scales, recipes)
        for budget, seed, lr_scale, recipe in settings:
            name = f"{recipe}-{budget:g}min-lr{lr_scale:g}-seed{seed}{suffix}"
            of_teacher = record.seconds_of(recipe, epochs=0)
            steps_per_epoch = len(source) // resolved[recipe].train.batch_size
            steps = steps_per_epoch * (60 * budget - of_teacher) / record.seconds_an_epoch[recipe]
            epochs = max(1, round(steps)) / steps_per_epoch
            entry = Finish(recipe, budget, lr_scale, seed, epochs, minutes=of_teacher / 60)
            fitted = with_length(resolved[recipe], epochs, steps_per_epoch)
            config = _entered(recipes[recipe], fitted, entry, folder / name, ranks)
            entry = entry._replace(epochs=config.train.epochs)
            finish = record.standing.get(name) or self._train(config, entry, ranks, should_stop)
            if _is_finished(folder / name, ranks):
                finish = self._scored(finish, folder / name, record, scorer)
            record.finishes[name] = finish
            save()
        for name in sorted(record.finishes.keys() - record.standing.keys()):
            log.warning(f"{name} is left out: it was scored in another way, and its run is gone.")
        return record

    def _untrained(self, config: Config, record: Record, scorer: Scorer) -> Finish:
        """Score the untrained starting weights, and return the result.

        Every call of a race does this again, which reveals whether the way of scoring has changed.
        """
        if pretrain_until_signalled(config, scorer.should_stop).interrupted:
            raise Stopped
        earlier = record.untrained or Finish("untrained", 0, 0, seed=0, epochs=0, minutes=0)
        finish = scorer.with_knn(earlier, config.out)
        has_linear = self.linear or earlier.linear is not None
        return scorer.with_linear(finish, config.out) if has_linear else finish

    def _train(
        self, config: Config, entry: Finish, ranks: Ranks, should_stop: ShouldStop
    ) -> Finish:
        try:
            if pretrain_until_signalled(config, should_stop).interrupted:
                raise Stopped
        # Divergence is a valid result when several learning rates are tried.
        except Diverged as failure:
            log.warning(f"{config.out}: {failure}")
        last_row = ranks.on_leader(lambda: read_rows(RunFolder(config.out).metrics, "step")[-1])
        return entry._replace(minutes=entry.minutes + last_row["seconds"] / 60)

    def _scored(self, finish: Finish, run: Path, record: Record, scorer: Scorer) -> Finish:
        has_linear = self.linear or finish.linear is not None
        if finish.knn is None or not record.counts(finish):
            finish = scorer.with_knn(finish, str(run))
        return scorer.with_linear(finish, str(run)) if has_linear else finish


def _as_new_run(recipe: Config, ranks: Ranks) -> Request:
    """Return a `Request` that resolves `recipe` as a new run, ignoring any run stored in `out`.

    A race's runs are in subfolders of `out`, so a run in `out` itself must not affect them.
    """
    return Request(recipe.override({"out": Path(recipe.out, recipe.preset_name)}), ranks)


def _is_finished(run: Path, ranks: Ranks) -> bool:
    return ranks.on_leader(RunFolder(run).finished.exists)


def _lock(folder: Path, held_by: ExitStack) -> None:
    busy = f"Another race is writing to {folder}. Stop it, or use another --out."
    held_by.enter_context(locked(folder / ".lock", busy))


def seconds_an_epoch(config: Config, source: Source, ranks: Ranks) -> float:
    """Time a few steps, and return the mean seconds per epoch over a run of `config`'s length."""
    pace = Pace.measure(config, source, ranks, with_teacher_pass=False)
    # Only the first epoch decodes, and a race's runs are often far longer than the preset's own.
    return replace(pace, decoding=0).seconds_of_steps(config) / config.train.epochs


def _entered(recipe: Config, fitted: Config, entry: Finish, out: Path, ranks: Ranks) -> Config:
    """Return the config of one run of a race: `recipe`, with the length that `fitted` has.

    `entry` gives the seed and scales the learning rate. A run that has already begun in `out` keeps
    its stored length and learning rate.
    """
    fitted = ranks.on_leader(RunFolder(out).stored_config) or fitted.override(
        {"optim.lr": fitted.optim.lr * entry.lr_scale, "optim.scale_lr": fitted.optim.scale_lr}
    )
    values = flatten(asdict(fitted))
    kept = {key: values[key] for key in _OF_AN_ENTRY}
    return recipe.override(kept | {"train.seed": entry.seed, "out": out})
