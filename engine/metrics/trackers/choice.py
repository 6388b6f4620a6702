"""Creating the experiment trackers that `log.to` names, and checking that they are installed."""

from importlib.util import find_spec
from pathlib import Path

from mocofast.base.errors import UsageError
from mocofast.engine.metrics.trackers.follower import Follower
from mocofast.engine.metrics.trackers.tracker import Tracker


def require_installed(names: tuple[str, ...]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UsageError(f"log.to names {name}. Install it: pip install 'mocofast[{name}]'")


def make_tracker(name: str, run: Path) -> Tracker:
    if name != "tensorboard":
        return Follower(name, run)
    from mocofast.engine.metrics.trackers.tensorboard import TensorBoard  # Slow to import.

    return TensorBoard(run)
