"""kNN accuracy during pretraining, on a separate labelled set and a copy of the weights."""

from mocofast.engine.checkpoint.pretrained import Pretrained
from mocofast.engine.config import Config
from mocofast.engine.evaluation.features import labelled_pair
from mocofast.engine.evaluation.knn import evaluate_knn
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.step import TrainStep
from mocofast.signals import ShouldStop, Stopped


class KnnMonitor:
    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config = config
        self._sets = labelled_pair(config.monitor.train, config.monitor.val, config, runtime)

    def measure(self, step: TrainStep, should_stop: ShouldStop) -> float | None:
        """None if any rank should stop before it is done."""
        model = Pretrained(self._config, step.tensors()).features(self._config.monitor.features)
        try:
            accuracy = evaluate_knn(model, *self._sets, should_stop)
        except Stopped:
            return None
        return accuracy.top1
