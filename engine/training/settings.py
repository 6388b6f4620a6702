"""From the config that was asked for to the one that runs: a stored run's, or a new one's."""

import logging

from mocofast.base.console import announce
from mocofast.data.index.cache import open_index
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import fitted_to
from mocofast.engine.training.startup_check import settled_config
from mocofast.engine.weights.initial import describe_init

log = logging.getLogger(__name__)


def run_config(asked: Config, ranks: Ranks, has_dataset: bool = False) -> Config:
    """It is yet to be `fitted` to the dataset, which changes nothing in a stored run's."""
    config = ranks.on_leader(lambda: _of_stored_run(asked, has_dataset) or _of_new_run(asked))
    if "data.workers" in asked.named:  # Nodes may differ in their cores.
        config = config.override({"data.workers": asked.data.workers})
    return settled_config(config, ranks)


def config_as_in_pretrain(asked: Config, ranks: Ranks) -> Config:
    """For the commands that time a run's step. They need no dataset, but may be given one."""
    config = run_config(asked, ranks)
    if not config.data.path:
        return config
    return ranks.on_leader(lambda: fitted_to(open_index(config.data.path, config.data), config))


def show_followed(config: Config) -> None:
    followed, optim = config.followed(), config.optim
    followed.pop("data.oversampling", None)  # Every new run sets it.
    if followed.pop("optim.scale_lr", None):
        scaled = optim.lr * config.train.batch_size / optim.base_batch_size
        followed["optim.lr"] = optim.lr, f"{scaled:.3g}, by optim.scale_lr"
    for key, (preset, value) in followed.items():
        announce({"followed": f"{key} {preset} -> {value}"}, notes=())


def _of_stored_run(asked: Config, has_dataset: bool) -> Config | None:
    folder = RunFolder(asked.out)
    if not (asked.out and folder.is_continued_by(asked, has_dataset)):
        return None
    stored = folder.stored_config()
    if stored is None and (newest := read_newest(folder.checkpoints)):
        stored = Config.of_stored_run(newest.content.get("config", {}))
    if stored is None:
        return None
    # No resume can undo where the run came from.
    named = {key: value for key, value in asked.named.items() if key != "model.init" or value}
    return stored.override(named)


def _of_new_run(asked: Config) -> Config:
    init = asked.model.init
    if asked.preset_name or asked.origin.has_file or not init:
        return asked
    is_headless, _ = describe_init(asked)
    adapting = asked.with_preset("adapt")
    if not is_headless or adapting == asked:
        return asked
    log.info(f"{init} has no head for the default recipe, so this run takes --preset adapt.")
    return adapting
