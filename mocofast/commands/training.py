"""The commands `pretrain`, `demo` and `ablate`, which train, and the diagnostic `doctor`."""

import time
from dataclasses import asdict
from importlib import resources
from pathlib import Path

import yaml
from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.outputs import local_path
from mocofast.base.signals import stop_requests
from mocofast.base.terminal import duration
from mocofast.commands.command import (
    CONTINUE_ME,
    STOPPED,
    Command,
    Result,
    add_overwrite,
    figure,
    interpret_if_asked,
    table,
)
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config


def _declare_pretrain(parser: Parser) -> None:
    parser.add_pretrain_options(out="the run folder. Given alone, it continues that run")
    parser.add_argument(
        "--extend",
        action="store_true",
        help="allow an existing run to continue with a larger train.epochs",
    )
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="print the final settings and the projected time and memory, and do not train",
    )


def _pretrain(arguments: Namespace) -> Result:
    # The clock starts here, so that it counts the seconds that importing torch takes.
    config, started = arguments.config, time.perf_counter()
    stored = RunFolder(config.out).stored_config() if config.out else None
    interpret_if_asked(stored if stored and "train.kernels" not in config.named else config)
    if arguments.dry_run:
        return _dry_run(config, started)
    from mocofast.engine.training.trainer import pretrain_until_signalled

    with stop_requests() as should_stop:
        outcome = pretrain_until_signalled(
            config, should_stop, extend=arguments.extend, started=started
        )
    text = f"Step {outcome.step} of {outcome.total_steps} is saved in {config.out}."
    if outcome.interrupted:
        return Result(asdict(outcome), [f"{text} The same command continues."], CONTINUE_ME)
    return Result(asdict(outcome), [text, *outcome.verdict])


def _dry_run(asked: Config, started: float) -> Result:
    from mocofast.engine.training.planning.dry_run import dry_run

    plan = dry_run(asked, started)
    settings, train = plan.config.stored(), plan.config.train
    of_teacher = f", of which the teacher's pass takes {duration(plan.teacher_seconds)}"
    done = f", of which {plan.steps_done:,} are done" if plan.steps_done else ""
    summary = {
        "length": f"{plan.total_steps:,} steps of {train.batch_size} images, or "
        f"{train.epochs:.3g} epochs{done}",
        "time": f"about {duration(plan.seconds)} on {plan.device}"
        + (of_teacher if plan.teacher_seconds else ""),
        "memory": f"about {plan.peak_memory_gb:.1f} GB for each rank",
        "ranks": f"{', '.join(map(str, plan.rank_counts))} can share the batch",
    }
    text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False, default_flow_style=None)
    lines = [*text.splitlines(), "", *table(summary.items()).splitlines(), "Nothing was trained."]
    return Result(vars(plan) | {"config": settings}, lines)


def _demo(arguments: Namespace) -> Result:
    from mocofast.demo import run_demo

    accuracies = run_demo(local_path(arguments.out))
    if accuracies is None:
        return STOPPED
    before, after = accuracies
    text = (
        f"kNN accuracy on the generated images: {before:.1f}% untrained, {after:.1f}% pretrained."
    )
    return Result({"knn_before": before, "knn_after": after}, text)


def _declare_ablate(parser: Parser) -> None:
    files = resources.files("mocofast").joinpath("ablations").iterdir()
    names = sorted(file.name.removesuffix(".yaml") for file in files)
    parser.add_argument("set", choices=names, help="which of the paper's ablations to run")
    parser.add_pretrain_options(out="the folder for the runs and report.html")
    add_overwrite(parser)


def _ablate(arguments: Namespace) -> Result:
    interpret_if_asked(arguments.config)
    from mocofast.engine.training.ablation import ablate

    runs = ablate(arguments.set, arguments.config, arguments.overwrite)
    if runs is None:
        return STOPPED
    summaries = {run.name: run.summary() for run in runs}
    columns = "loss", "chance_loss", "top1", "knn_top1"
    rows = [
        [name, *(figure(summary[key], "{:.2f}") for key in columns)]
        for name, summary in summaries.items()
    ]
    report = str(Path(arguments.config.out, "report.html"))
    text = table([("run", "loss", "chance", "pretext %", "kNN %"), *rows])
    return Result({"runs": summaries, "report": report}, [*text.splitlines(), f"Wrote {report}."])


def _doctor(arguments: Namespace) -> Result:
    from mocofast.doctor import examine

    found = examine()
    hardware = {name: found[name] for name in ("device", "gpus", "cores")}
    paths = {
        name: why if why == "ok" else f"no: {why}" for name, why in found["fast_paths"].items()
    }
    versions = {name: version or "not installed" for name, version in found["versions"].items()}
    return Result(found, "\n\n".join(table(part.items()) for part in (hardware, versions, paths)))


COMMANDS = [
    Command(
        "pretrain",
        "train an encoder; the same command again continues the run",
        _declare_pretrain,
        _pretrain,
    ),
    Command(
        "demo",
        "pretrain on generated images, and show the gain in kNN accuracy",
        lambda parser: parser.add_argument(
            "--out",
            type=str,
            default="runs/demo",
            help="the folder for the generated images and the runs",
        ),
        _demo,
    ),
    Command(
        "ablate", "run a set of the paper's ablations, and report it", _declare_ablate, _ablate
    ),
    Command(
        "doctor", "show versions, devices, and which fast paths work here", lambda _: None, _doctor
    ),
]
