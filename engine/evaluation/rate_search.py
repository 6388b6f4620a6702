"""Choosing the linear probe's learning rate by cross-validation, in a single training run.

The best learning rate depends on the scale of the features, which differs a thousandfold between
backbones. So many linear heads train side by side on the same features. For each learning rate, one
head learns from all images, and one head for each fold learns without that fold. The held-out folds
choose the learning rate, and the result is its head that learnt from all images.
"""

import logging
import math

import torch
from torch import Tensor

from mocofast.engine.evaluation.features import ImageSet
from mocofast.engine.evaluation.related import families_of_each_class
from mocofast.engine.evaluation.splits import stratified_folds

log = logging.getLogger(__name__)

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_FOLDS, _ENOUGH_HELD_OUT = 5, 1500
_NO_FOLD = -1


class RateSearch:
    """The plan for a search of learning rates: each head's learning rate and held-out fold.

    The heads form a flattened grid `[1 + folds, learning rates]`, whose first row holds out
    nothing. If `lr` is given, there is no search and only one head.
    """

    def __init__(self, train: ImageSet, lr: float | None) -> None:
        self._train, self.rates = train, (lr,) if lr else RATES
        folds = 0 if lr else min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / len(train)))
        self.rate_of_head = torch.tensor(self.rates, dtype=torch.float64).repeat(1 + folds)
        self._fold_of_head = torch.arange(_NO_FOLD, folds).repeat_interleave(len(self.rates))
        labels, families = train.labels(train.samples), train.relations().family
        of_images = stratified_folds(labels, families, _FOLDS, train.config.train.seed)
        # If all of a class's images are related, they are never held out. A head that had not seen
        # the class could get them right only by having learnt nothing.
        is_only = families_of_each_class(labels, families, len(train.classes))[labels] == 1
        of_images[torch.isin(families, families[is_only])] = _FOLDS
        self._fold_of_sample = torch.zeros(len(train.source), dtype=torch.int64)
        self._fold_of_sample[train.samples] = of_images
        self.held_out = train.only(train.samples[of_images < folds])

    def hidden(self, ids: Tensor) -> Tensor:
        """Return a mask `[images, heads]` that is true where an image is held out from a head."""
        return self._fold_of_sample[ids, None] == self._fold_of_head

    def best_head(self, predicted: Tensor, ids: Tensor) -> int:
        """Return the index of the all-images head whose learning rate did best on the folds.

        `predicted` holds each head's predicted class, `[images, heads]`, for this rank's images
        `ids`. Only the predictions for held-out images count.
        """
        ranks = self._train.runtime.ranks
        hidden = self.hidden(ids)
        hits = hidden & (predicted == self._train.labels(ids)[:, None])
        own = torch.stack([hits.sum(0), hidden.sum(0)]).view(2, -1, len(self.rates)).sum(1)
        scores, asked = torch.stack(ranks.gather_objects(own)).sum(0)
        if ranks.leads and asked[0]:
            by_rate = zip(self.rates, (scores / asked).tolist(), strict=True)
            listed = ", ".join(f"{rate:g}: {share:.1%}" for rate, share in by_rate)
            images = f"{int(asked[0]):,} training images"
            log.info(f"Accuracy for each learning rate, cross-validated on {images}: {listed}")
        # A tie goes to the middle learning rate, since the lowest may barely have learnt, and the
        # highest is erratic.
        return int((scores == scores.max()).nonzero().median())
