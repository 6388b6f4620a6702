"""ablate race."""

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

_RIVALS = {True: ["cifar10-cpu", "v3-cpu"], False: ["v2", "v3"]}  # By whether it is for a CPU.


def _declare(parser: Parser) -> None:
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=PRESETS,
        help="the presets to run; by default --preset, and v2 and v3 or their forms for a CPU. "
        "With a teacher, the default rival is `adapt` if there is a model.init, and else `fast`",
    )
    parser.add_argument(
        "--minutes",
        nargs="+",
        type=float,
        help="the budgets; by default 2 6 18, or up to the time of a train.epochs that you name",
    )
    parser.add_argument(
        "--lr_scales", nargs="+", type=float, default=[1], help="multiples of each recipe's rate"
    )
    parser.add_argument(
        "--seeds", nargs="+", type=int, help="a run for each; by default train.seed"
    )
    parser.add_argument("--linear", action="store_true", help="also score by a cached linear probe")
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
