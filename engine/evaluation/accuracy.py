"""Computing the accuracy figures that kNN, the linear probe and fine-tuning all report."""

from typing import Any, NamedTuple

from torch import Tensor

from mocofast.engine.hits import Hits

GUESSES, NO_GUESS = 5, -1


class Accuracy(NamedTuple):
    """A classifier's accuracy on a validation set, in percent.

    `balanced` is the mean over the classes of each class's own top-1 accuracy.
    """

    top1: float
    top5: float
    balanced: float
    images: int  # The number of validation images that were classified.
    train_images: int | None = None
    k: int | None = None  # The number of neighbours, for kNN.
    lr: float | None = None  # The learning rate, for a trained classifier.
    hits: Hits | None = None  # Whether each image was right, for error margins and comparisons.

    @classmethod
    def of(cls, guesses: Tensor, labels: Tensor, classes: int) -> "Accuracy":
        """Return the accuracy of `guesses`, which has up to five classes per image, best first."""
        hits, images = guesses == labels[:, None], len(labels)
        in_top5 = int(hits.sum()) if classes > GUESSES else images
        sizes = labels.bincount()
        recalls = labels.bincount(hits[:, 0].double()) / sizes
        balanced = 100 * recalls[sizes > 0].mean().item()
        return cls(100 * int(hits[:, 0].sum()) / images, 100 * in_top5 / images, balanced, images)

    def describe(self) -> str:
        setting = f"k = {self.k}" if self.k else f"lr {self.lr:g}"
        return (
            f"top-1 {self.top1:.2f}% on {self.images:,} images; top-5 {self.top5:.2f}%, "
            f"class-balanced {self.balanced:.2f}% ({setting}, from {self.train_images:,} images)"
        )

    def as_dict(self) -> dict[str, Any]:
        figures = self._replace(hits=None)._asdict()
        return {name: value for name, value in figures.items() if value is not None}
