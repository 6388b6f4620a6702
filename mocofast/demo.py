"""The `demo` command, which pretrains and evaluates on generated images in a minute or two."""

import logging
from pathlib import Path

from mocofast.base.signals import stop_requests
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.tools.synthetic import PATTERNS, write_patterns
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import local_device
from mocofast.engine.evaluation.jobs import Evaluation
from mocofast.engine.training.trainer import pretrain_until_signalled

log = logging.getLogger(__name__)

_TRAIN_IMAGES, _VAL_IMAGES, _SIZE = 3072, 600, (48, 48)
_EPOCHS = 8


def run_demo(out: Path) -> tuple[float, float] | None:
    """Run the demo in the folder `out`, and return the kNN accuracy before and after pretraining.

    Return None if a signal stopped it.
    """
    log.info(
        f"Generating {_TRAIN_IMAGES} + {_VAL_IMAGES} synthetic JPEGs of {len(PATTERNS)} kinds in "
        f"{out / 'images'}. Pretraining does not see their labels; the kNN test does."
    )
    train = str(write_patterns(out / "images/train", _TRAIN_IMAGES, _SIZE, seed=0))
    val = str(write_patterns(out / "images/val", _VAL_IMAGES, _SIZE, seed=1))
    backend = "auto" if why_unavailable("dali", local_device()) else "dali"
    keys = {"data.path": train, "data.backend": backend, "train.epochs": _EPOCHS}
    config = Config.preset("fast-cpu").override(keys | {"train.log_every": 24})
    runs = {out / "untrained": 0, out / "run": None}
    with stop_requests() as should_stop:
        for folder, stop in runs.items():
            run = config.override({"out": folder, "train.stop_at_step": stop})
            if pretrain_until_signalled(run, should_stop).interrupted:
                return None
    before, after = (Evaluation(checkpoint=str(folder)).knn(train, val).top1 for folder in runs)
    return before, after
