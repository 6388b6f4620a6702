"""Scoring a race's runs from their saved weights, so that all can be rescored in the same way."""

import math
from dataclasses import dataclass, replace
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.base.signals import ShouldStop
from mocofast.bench.race.standings import Finish
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.evaluation.jobs import Evaluation
from mocofast.engine.hits import Hits
from mocofast.engine.inputs import make_loader
from mocofast.engine.runtime.plan import loader_runtime
from mocofast.engine.training.monitor import KnnSample, monitor_checksum
from mocofast.engine.weights.loading import load_pretrained


@dataclass(frozen=True)
class Scorer:
    """Measures the kNN and linear-probe accuracy of a race's finished runs.

    It uses `monitor.train` and `monitor.val`. Without them, it measures kNN on a sample of
    `source`.
    """

    candidate: Config
    source: Source
    ranks: Ranks
    should_stop: ShouldStop

    def with_knn(self, finish: Finish, run: str) -> Finish:
        """Return `finish` with the kNN accuracy of the weights in the run folder `run`.

        Its linear-probe score is dropped if the images, labels or features for scoring have
        changed.
        """
        hits = self._on_monitor(run) if self.candidate.monitor.val else self._on_sample(run)
        if finish.scoring != hits.checksum:
            finish = finish._replace(linear=None, linear_margin=None)
        return finish._replace(knn=hits.top1, knn_margin=hits.margin, scoring=hits.checksum)

    def with_linear(self, finish: Finish, run: str) -> Finish:
        if finish.linear is not None:
            return finish
        monitor = self.candidate.monitor
        hits = self._job(run).linear(monitor.train, monitor.val, cached=True).hits
        assert hits is not None
        return finish._replace(linear=hits.top1, linear_margin=hits.margin)

    def _job(self, run: str) -> Evaluation:
        keys = "workers", "max_unusable", "label_column", "root", "cache_gb"
        options: dict[str, Any] = {key: getattr(self.candidate.data, key) for key in keys}
        batch_size = self.ranks.size * math.ceil(Evaluation.batch_size / self.ranks.size)
        return Evaluation(checkpoint=run, batch_size=batch_size, **options)

    def _on_monitor(self, run: str) -> Hits:
        monitor = self.candidate.monitor
        hits = self._job(run).knn(monitor.train, monitor.val, monitor.features).hits
        assert hits is not None
        return replace(hits, checksum=monitor_checksum(monitor.features, hits.checksum))

    def _on_sample(self, run: str) -> Hits:
        weights = load_pretrained(run)
        # The run's `memory` backend would need room for the whole dataset, for only a sample.
        loading = {"data.backend": "auto", "data.workers": self.candidate.data.workers}
        config = weights.config.override(loading)
        runtime = loader_runtime(config, self.ranks)
        sample = KnnSample(make_loader(self.source, config.data, runtime), config, runtime)
        hits = sample.measure(weights, self.should_stop) if sample.can_be_scored else None
        if hits is None:
            raise UsageError(
                f"Fewer than two classes of {self.source.location} have two unrelated images each, "
                "and a race is scored by accuracy. Give labelled images as monitor.train and "
                "monitor.val."
            )
        return hits
