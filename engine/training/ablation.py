"""Running a set of the paper's ablations, each as an ordinary run, and reporting them together."""

import logging
from importlib import resources
from pathlib import Path

import yaml

from mocofast.base.errors import UsageError
from mocofast.base.outputs import Output, local_path
from mocofast.base.signals import stop_requests
from mocofast.data.index.cache import open_index
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.metrics.report import Run, write_report
from mocofast.engine.training.loop import Diverged
from mocofast.engine.training.trainer import pretrain_until_signalled

log = logging.getLogger(__name__)


def ablation_configs(name: str, base: Config) -> list[Config]:
    text = resources.files("mocofast").joinpath(f"ablations/{name}.yaml").read_text("utf-8")
    return [
        base.override({**changes, "out": Path(base.out, run)})
        for run, changes in yaml.safe_load(text).items()
    ]


def ablate(name: str, base: Config, overwrite: bool = False) -> list[Run] | None:
    """Train each run of the ablation set `name`, write their report, and return the runs.

    Return None if a signal interrupted the set. Finished runs are skipped, so the same call
    continues it.
    """
    if not base.out:
        raise UsageError("No folder for the runs was given. Set --out.")
    report = local_path(base.out) / "report.html"
    # The report's path is checked now, so that a bad one is refused before any training.
    output = Output(report, "a report", overwrite, [base.model.init])
    if output.path.exists() and base.data.path:
        output.protect(open_index(base.data.path, base.data).files())
    # The sets vary the paper's recipe, whatever the weights that they start from.
    configs = ablation_configs(name, base.with_preset(base.preset_name or "v2"))
    # Signals are caught once for the whole set, so that one in a run's last step stops the next
    # run.
    with stop_requests() as should_stop, join_ranks(base.train.timeout_s) as ranks:
        for config in configs:
            try:
                if pretrain_until_signalled(config, should_stop).interrupted:
                    return None
            # Divergence is a valid result, and some ablations are meant to give it.
            except Diverged as failure:
                log.warning(f"{config.out}: {failure}")
        folders = [config.out for config in configs]
        return ranks.on_leader(lambda: write_report(folders, report, overwrite))
