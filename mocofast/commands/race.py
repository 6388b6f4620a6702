"""The `ablate race` command, which compares recipes by accuracy against training time."""

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.signals import Stopped
from mocofast.commands.command import (
    STOPPED,
    Command,
    Result,
    add_overwrite,
    figure,
    interpret_if_asked,
    table,
)
from mocofast.engine.config import PRESETS

# The presets that a candidate is raced against by default, by whether it is a preset for a CPU.
_RIVALS = {True: ["cifar10-cpu", "v3-cpu"], False: ["v2", "v3"]}


def _declare(parser: Parser) -> None:
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=PRESETS,
        help="the presets to compare. By default, --preset runs against v2 and v3, or against "
        "their CPU versions. With a teacher, it runs against `adapt` if model.init is set, "
        "and otherwise against `fast` or `fast-cpu`",
    )
    parser.add_argument(
        "--minutes",
        nargs="+",
        type=float,
        help="the time budgets in minutes, for each of which every recipe is trained; by default "
        "2 6 18. If you set train.epochs, the default is three budgets up to the time that "
        "those epochs take",
    )
    parser.add_argument(
        "--lr_scales",
        nargs="+",
        type=float,
        default=[1],
        help="the factors on each recipe's learning rate to try",
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        help="the random seeds with which each run is repeated; by default, only train.seed",
    )
    parser.add_argument(
        "--linear",
        action="store_true",
        help="also score each run with a linear probe on cached features",
    )
    parser.add_pretrain_options(out="the folder for the runs and report.html", preset=None)
    add_overwrite(parser)


def _race(arguments: Namespace) -> Result:
    interpret_if_asked(arguments.config)
    import torch

    from mocofast.bench.race.race import Race
    from mocofast.bench.race.standings import METRICS, Finish, Metric, describe, leads

    model, fastest = arguments.config.model, "fast" if torch.cuda.is_available() else "fast-cpu"
    candidate = arguments.preset or ("distill" if model.teacher else fastest)
    rivals = _RIVALS[candidate.endswith("-cpu")]
    if model.teacher:
        rivals = ["adapt" if model.init else fastest]
    race = Race(
        candidate=arguments.config.with_preset(candidate),
        recipes=arguments.recipes or list(dict.fromkeys([candidate, *rivals])),
        minutes=arguments.minutes or [],
        lr_scales=arguments.lr_scales,
        seeds=arguments.seeds or [arguments.config.train.seed],
        linear=arguments.linear,
        overwrite=arguments.overwrite,
    )
    try:
        record, report = race.run()
    except Stopped:
        return STOPPED

    def score(run: Finish, metric: Metric) -> str:
        return figure(getattr(run, metric), f"{{:.2f}} ± {run.margin(metric):.1f}")

    finishes = list(record.standing.values())
    found = {metric: leads(finishes, candidate, metric) for metric in METRICS}
    rows = [
        (
            name,
            f"{run.epochs:.3g}",
            f"{run.minutes:.2f}",
            *(score(run, metric) for metric in METRICS),
        )
        for name, run in ({"untrained": record.untrained} | record.standing).items()
        if run
    ]
    lines = table([("run", "epochs", "minutes", "kNN %", "linear %"), *rows]).splitlines()
    lines += [f"By {METRICS[m]}: {describe(each, candidate)}" for m in found for each in found[m]]
    values = {
        "runs": {name: run._asdict() for name, run in record.standing.items()},
        "untrained": record.untrained and record.untrained._asdict(),
        "leads": [
            {"metric": metric, **lead._asdict(), "rival": lead.rival._asdict()}
            for metric in found
            for lead in found[metric]
        ],
        "report": str(report),
    }
    return Result(values, [*lines, f"Wrote {report}."])


COMMANDS = [Command("ablate race", "draw recipes' accuracy against training time", _declare, _race)]
