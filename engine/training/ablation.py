"""Running a set of the paper's ablations, each as an ordinary run, and reporting them together."""

from importlib import resources
from pathlib import Path

import yaml

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.metrics.report import Run, write_report
from mocofast.engine.training.trainer import pretrain_until_signalled
from mocofast.errors import UsageError
from mocofast.signals import stop_requests


def ablation_configs(name: str, base: Config) -> list[Config]:
    text = resources.files("mocofast").joinpath(f"ablations/{name}.yaml").read_text("utf-8")
    return [
        base.override({**changes, "out": Path(base.out, run)})
        for run, changes in yaml.safe_load(text).items()
    ]


def ablate(name: str, base: Config) -> list[Run] | None:
    """Finished runs are skipped, so the same call continues a set. None means interrupted."""
    if not base.out:
        raise UsageError("No folder for the runs was given. Set --out.")
    configs = ablation_configs(name, base)
    # Once for the whole set, so that a signal in a run's last step stops the next run.
    with stop_requests() as should_stop, join_ranks(base.train.timeout_s) as ranks:
        for config in configs:
            if pretrain_until_signalled(config, should_stop).interrupted:
                return None
        folders = [config.out for config in configs]
        return ranks.on_leader(lambda: write_report(folders, Path(base.out, "report.html")))
