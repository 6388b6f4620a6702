"""The work of `eval`, `predict`, `embed` and `similar`, from weights and datasets to a result.

Each job runs on any number of ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from mocofast.base.console import announce, log_to_console
from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.marks import Kind
from mocofast.base.outputs import Output
from mocofast.base.signals import Stopped, stop_requests
from mocofast.data.config import BackendName, ColorChoice, DataConfig, Ranges
from mocofast.data.readers.kinds import is_array, is_image
from mocofast.engine.config import Config, Features, InferenceConfig, Precision, TrainConfig
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.evaluation.accuracy import Accuracy
from mocofast.engine.evaluation.classifier import Classifier, ClassifierRecipe, trained_classifier
from mocofast.engine.evaluation.features import ImageSet, Outputs, relate
from mocofast.engine.evaluation.knn import evaluate_knn
from mocofast.engine.evaluation.labelled_pair import LabelledPair
from mocofast.engine.evaluation.masked_images import MaskedImages, images_in
from mocofast.engine.evaluation.predictions import Predictions, write_predictions
from mocofast.engine.evaluation.segmentation import (
    PixelFeatures,
    SegmentationProbe,
    SegmentationScore,
)
from mocofast.engine.evaluation.segmentation_sheet import draw_predictions
from mocofast.engine.evaluation.similar import draw_sheet, find_neighbours
from mocofast.engine.inputs import BAND_KEYS, Images, open_source, with_measured_bands
from mocofast.engine.models.own import own_backbone
from mocofast.engine.runtime.plan import Runtime, loader_runtime
from mocofast.engine.weights.classifier_file import ClassifierLayer, classifier_state
from mocofast.engine.weights.loading import load_at_size
from mocofast.engine.weights.pretrained import Pretrained

_MOST_ON_A_SHEET = 64  # The limit on both the rows and the neighbours per row in `similar`.


def evaluate(
    checkpoint: str | Path,
    train: Images,
    val: Images,
    protocol: Literal["knn", "linear", "finetune", "segment"] = "knn",
    *,
    backbone: nn.Module | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate a checkpoint, and return the dict that `mocofast eval PROTOCOL --json` prints.

    `options` are that command's flags. `train` and `val` are paths, or except for `segment` also
    Python datasets. `backbone` is your own module, if the weights are for one. If a stop signal
    ends `linear` or `finetune`, the result is `{"interrupted": True}`, and the same call continues.
    """
    protocols: dict[str, Callable[..., Accuracy | SegmentationScore]] = {
        "knn": Evaluation.knn,
        "linear": Evaluation.linear,
        "finetune": Evaluation.finetune,
        "segment": Evaluation.segment,
    }
    if protocol not in protocols:
        raise UsageError(f"There is no protocol {protocol!r}. Choose from: {', '.join(protocols)}.")
    options.setdefault("precision", "fp32" if protocol in ("knn", "segment") else "auto")
    shared = {f.name: options.pop(f.name) for f in fields(Evaluation) if f.name in options}
    try:
        with log_to_console(), own_backbone(shared.pop("arch", None), backbone) as arch:
            job = Evaluation(checkpoint=str(checkpoint), arch=arch, **shared)
            return protocols[protocol](job, train, val, **options).as_dict()
    except Stopped:
        return {"interrupted": True}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The options that `eval`, `predict`, `embed` and `similar` share, with a method for each."""

    checkpoint: str
    arch: str | None = None  # The backbone's architecture, for a file that does not state it.
    batch_size: int = 256
    image_size: int | None = None  # Pixels per side. By default, as in pretraining.
    channels: int | None = None  # By default, the weights' own. RGB weights adapt to any number.
    precision: Precision = "fp32"
    backend: BackendName = "auto"
    color: ColorChoice = "auto"
    workers: int | None = None
    value_range: Ranges | None = None  # By default, as in pretraining.
    max_unusable: float = DataConfig.max_unusable
    label_column: str = ""
    group_column: str | None = None  # By default, as in pretraining, where the images have it.
    root: str = ""
    cache_gb: float = DataConfig.cache_gb
    label_fraction: float = 1.0
    seed: int = 0
    out: str | Path = ""
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 2:
            raise UsageError(f"--batch_size is {self.batch_size}. Use at least 2.")
        if not 0 < self.label_fraction <= 1:
            raise UsageError("--label_fraction must be above 0 and at most 1, such as 0.1 for 10%.")

    @contextmanager
    def _open(self, dataset: Images) -> Iterator[tuple[Pretrained, InferenceConfig, Runtime]]:
        """Load the weights and join the ranks. Yield the weights, their config and the runtime.

        For images that are not RGB, any value range, mean or std that the weights do not state is
        measured on `dataset`.
        """
        pretrained = load_at_size(self.checkpoint, self.arch, self.image_size)
        is_adapted = self.channels not in (None, pretrained.config.data.channels)
        if self.channels is not None:
            pretrained = pretrained.with_channels(DataConfig(channels=self.channels).channels)
        theirs = pretrained.config
        if self.value_range:
            theirs = theirs.override({"data.value_range": self.value_range})
        data = DataConfig(
            root=str(self.root),
            label_column=str(self.label_column),
            group_column=str(
                theirs.data.group_column if self.group_column is None else self.group_column
            ),
            cache_gb=self.cache_gb,
            image_size=theirs.data.image_size,
            channels=theirs.data.channels,
            tiff_channels=theirs.data.tiff_channels,
            backend=self.backend,
            color=self.color,
            workers=self.workers,
            max_unusable=self.max_unusable,
        )
        train = TrainConfig(batch_size=self.batch_size, precision=self.precision, seed=self.seed)
        with join_ranks() as ranks:
            if is_adapted:
                # The dataset's channels are measured as in a run that starts from these weights.
                bands = {"data.channels": data.channels, "data.value_range": self.value_range}
                new = with_measured_bands(
                    open_source(dataset, data), Config().override(bands), ranks
                )
                theirs = theirs.override({key: new.settled[key] for key in BAND_KEYS})
            elif data.channels != 3:
                theirs = with_measured_bands(open_source(dataset, data), theirs, ranks)
            pretrained = replace(pretrained, config=theirs)
            data = replace(data, value_range=theirs.data.value_range)
            config = InferenceConfig(
                data=data, augment=theirs.augment, model=theirs.model, train=train
            )
            runtime = loader_runtime(config, ranks)
            if ranks.leads:
                setup = runtime.describe()
                shown = {name: setup[name] for name in ("device", "precision", "collectives")}
                announce(shown, runtime.notes)
            yield pretrained, config, runtime

    def _output(self, kind: Kind, *inputs: str) -> Output:
        return Output(self.out, kind, self.overwrite, [self.checkpoint, *inputs])

    def _labelled_pair(
        self, train: Images, val: Images, config: InferenceConfig, runtime: Runtime
    ) -> LabelledPair:
        needs_groups = self.group_column is not None
        sets = LabelledPair.open(train, val, config, runtime, self.label_fraction, needs_groups)
        _announce_loader(sets.train)
        return sets

    def knn(
        self, train: Images, val: Images, features: Features = "pooled", k: int | None = None
    ) -> Accuracy:
        if k is not None and k < 1:
            raise UsageError(f"--k is {k}. Use at least 1.")
        if self.out:
            raise UsageError("kNN has no classifier to write to `out`. Use `embed` for features.")
        with self._open(train) as (pretrained, config, runtime):
            sets = self._labelled_pair(train, val, config, runtime)
            sets.require_unrelated_neighbours()
            return evaluate_knn(pretrained.features(features), sets, k=k)

    def linear(
        self,
        train: Images,
        val: Images,
        epochs: int = 100,
        lr: float | None = None,
        cached: bool = False,
    ) -> Accuracy:
        return self._classify(train, val, ClassifierRecipe(epochs=epochs, lr=lr, cached=cached))

    def finetune(self, train: Images, val: Images, epochs: int = 100, lr: float = 0.03) -> Accuracy:
        recipe = ClassifierRecipe(epochs=epochs, lr=lr, weight_decay=1e-4, finetune=True)
        return self._classify(train, val, recipe)

    def _classify(self, train: Images, val: Images, recipe: ClassifierRecipe) -> Accuracy:
        paths = (str(each) for each in (train, val) if isinstance(each, str | Path))
        output = self._output("weights", *paths) if self.out else None
        with self._open(train) as (pretrained, config, runtime):
            sets = self._labelled_pair(train, val, config, runtime).without_relatives_of_val()
            if output:
                _protect(output, sets.train, sets.val)
            backbone = pretrained.backbone()
            with (
                stop_requests() as should_stop,
                trained_classifier(backbone, sets, recipe, should_stop) as (score, model),
            ):
                if output and runtime.ranks.leads:
                    _save_classifier(model, sets.train.classes, config, output, score)
            return score

    def segment(self, train: str | Path, val: str | Path) -> SegmentationScore:
        """Train and score a linear probe for segmentation. Rank 0 does all of the work."""
        if not all(isinstance(each, str | Path) for each in (train, val)):
            raise UsageError("`segment` takes two folders, each with `images/` and `masks/`.")
        if self.out and not str(self.out).lower().endswith(".png"):
            raise UsageError("Set --out to the .png file that the picture goes to.")
        output = self._output("a picture") if self.out else None

        def score() -> SegmentationScore:
            features = PixelFeatures(pretrained, runtime, self.image_size)
            known = MaskedImages(str(train), config.data)
            asked = MaskedImages(str(val), config.data, like=known)
            if output:
                output.protect(chain(known.files(), asked.files()))
            probe = SegmentationProbe(features, known.without_copies_of(asked), self.seed)
            if output:
                with output.write("png") as file:
                    draw_predictions(probe, asked).save(file, "PNG")
            return probe.score(asked)

        with self._open(images_in(str(train))) as (pretrained, config, runtime):
            return runtime.ranks.on_leader(score)

    def predict(self, data: str) -> Predictions:
        """Write the class that a saved classifier gives each image to the CSV file `self.out`.

        `data` is a dataset or a single image file. Rank 0 does all of the work.
        """
        output = self._output("predictions", data)
        is_one_image = (is_image(data) or is_array(data)) and Path(data).is_file()
        dataset = [Path(data).read_bytes()] if is_one_image else data

        def label() -> Predictions:
            if pretrained.classifier is None:
                raise UsageError(
                    f"{self.checkpoint} is no classifier with class names. Save one with "
                    "`mocofast eval linear --out` or `mocofast eval finetune --out`."
                )
            alone = replace(runtime, ranks=Ranks(runtime.device))
            images = ImageSet.open(dataset, config, alone)
            _protect(output, images)
            path_of = (lambda _: data) if is_one_image else images.source.path
            classifier, classes = pretrained.with_classifier(), pretrained.classifier.classes
            with output.write("plain") as file:
                return write_predictions(classifier, classes, images, path_of, file)

        # Unusable files are listed in the result, so the limit on their share is lifted.
        job = replace(self, max_unusable=1.0, group_column="")
        with job._open(dataset) as (pretrained, config, runtime):
            return runtime.ranks.on_leader(label)

    def embed(self, data: str) -> tuple[int, int]:
        """Write each image's features and path, and any labels and groups, to an .npz file.

        Return the shape of the features, which is (images, width).
        """
        output = self._output("features", data)
        # The pretraining run's group column is not used by default. A group column is never taken
        # as the class, so it could hide the dataset's labels.
        job = replace(self, group_column=self.group_column or "")
        with job._images(data, output) as (pretrained, images):
            (features, ids), source = _pooled_features(pretrained, images), images.source
            if images.runtime.ranks.leads:
                arrays: dict[str, Any] = {
                    "features": features.numpy(),
                    "paths": np.array([source.path(sample) for sample in ids.tolist()]),
                }
                if images.classes:
                    announce({"classes": source.labels.describe()}, ())
                    arrays["labels"] = source.labels[ids.numpy()]
                    arrays["classes"] = np.array(images.classes)
                if images.groups:
                    arrays["groups"] = images.groups.ids(ids.numpy())
                with output.write("zip") as file:
                    np.savez(file, **arrays)
            return len(features), features.shape[1]

    def similar(
        self, data: str, rows: int, neighbours: int, before: str = ""
    ) -> list[list[list[str]]]:
        """Draw `rows` random images beside their nearest neighbours, in the PNG file `self.out`.

        Return a list of rows for each encoder, with that of `before` first if it is given. A row
        holds an image's path, followed by its neighbours' paths.
        """
        if not str(self.out).lower().endswith(".png"):
            raise UsageError("Set --out to the .png file that the sheet goes to.")
        if not all(1 <= count <= _MOST_ON_A_SHEET for count in (rows, neighbours)):
            raise UsageError(f"--rows and --neighbours must be from 1 to {_MOST_ON_A_SHEET}.")
        output = self._output("a picture", data, before or self.checkpoint)
        with self._images(data, output) as (pretrained, images):
            encoders = {"Nearest neighbours": pretrained}
            if before:
                earlier = load_at_size(before, self.arch, images.config.data.image_size)
                if (channels := images.config.data.channels) != earlier.config.data.channels:
                    # Adapt the earlier weights as a run that starts from them does.
                    earlier = earlier.with_channels(channels)
                    earlier = replace(
                        earlier, config=replace(earlier.config, augment=images.config.augment)
                    )
                encoders = {f"Before: {before}": earlier, f"After: {self.checkpoint}": pretrained}
            if images.groups:
                relate(images)
            panels = {}
            for title, encoder in encoders.items():
                values, ids = _pooled_features(encoder, images)
                relations = images.relations(ids) if images.groups else None
                panels[title] = find_neighbours(values, ids, relations, rows, neighbours, self.seed)
            if images.runtime.ranks.leads:
                with output.write("png") as file:
                    draw_sheet(panels, images.loader.backend).save(file, "PNG")
            return [
                [list(map(images.source.path, row)) for row in found.samples.tolist()]
                for found in panels.values()
            ]

    @contextmanager
    def _images(self, data: str, output: Output) -> Iterator[tuple[Pretrained, ImageSet]]:
        with self._open(data) as (pretrained, config, runtime):
            images = ImageSet.open(
                data, config, runtime, needs_groups=self.group_column is not None
            )
            _announce_loader(images)
            _protect(output, images)
            yield pretrained, images


def _pooled_features(pretrained: Pretrained, images: ImageSet) -> Outputs:
    """Return the backbone's pooled features of all images, gathered from all ranks.

    The images are normalised as these weights expect, whatever the config of `images` says.
    """
    runtime, config = images.runtime, replace(images.config, augment=pretrained.config.augment)
    backbone = pretrained.backbone().to(runtime.device).to(memory_format=torch.channels_last)
    outputs = ImageSet(images.loader, config, runtime).run(backbone, "features")
    return outputs.gathered(runtime.ranks)


def _protect(output: Output, *sets: ImageSet) -> None:
    files = (file for images in sets for file in images.source.files())
    sets[0].runtime.ranks.on_leader(lambda: output.protect(files))


def _save_classifier(
    model: Classifier, classes: list[str], config: InferenceConfig, output: Output, score: Accuracy
) -> None:
    layer = ClassifierLayer(model.fc.weight.detach(), model.fc.bias.detach(), list(classes))
    state = classifier_state(model.backbone.state_dict(), layer, config)
    try:
        with output.write("zip") as file:
            torch.save(state, file)
    except OSError as error:
        raise TrainingError(
            f"The result is {score.describe()}.",
            f"Cannot write {output.path}: {error.strerror}. "
            "Make room or name another --out, and run the command again.",
        ) from error


def _announce_loader(images: ImageSet) -> None:
    if images.runtime.ranks.leads:
        announce({"loader": images.loader.settings.backend}, images.loader.settings.notes)
