"""The sampler, which computes each step's images and augmentations from the seed and the step."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import AugmentConfig
from mocofast.data.labels.groups import Groups
from mocofast.data.randomness import Ints, Purpose, uniform
from mocofast.data.sampling.augment import (
    COLOR_DRAWS,
    CROP_DRAWS,
    TURN_DRAWS,
    CentreCrops,
    RandomCrops,
    color_programs,
    turns,
)
from mocofast.data.sampling.order import ORDERS, RUN_LENGTH, stream_order, window_size
from mocofast.data.sampling.views import ViewGroup, group_of_each_view
from mocofast.data.transform import transform_seeds
from mocofast.kernels.color_reference import PROGRAM_LENGTH, SIGMA, SLOTS

_SHARE_AHEAD = 0.7


@dataclass(frozen=True)
class Plan:
    """The images and augmentation parameters of one rank's share of a batch.

    `programs` holds each view's colour augmentation, and is `[images, views, PROGRAM_LENGTH]`.
    """

    ids: Ints  # The images' sample numbers.
    groups: tuple[ViewGroup, ...]
    crops: RandomCrops | CentreCrops
    programs: NDArray[np.float32]
    # The flags for vertical flips and rotations: [images, views, 3].
    turns: NDArray[np.bool_] | None = None
    # The (run number, epoch) of each run of consecutive samples that this batch or a later one
    # reads from, so that the source can fetch those runs whole and ahead of time.
    runs: tuple[tuple[int, int], ...] = ()
    # Each image's group of related images, if `data.group_column` is set. Each view then comes from
    # its own file and has its own row in the plan: first an image's, then its partner's.
    group_ids: Ints | None = None
    # The seeds for the user's transform, if there is one: [images, views, 3].
    seeds: Ints | None = None

    @property
    def views(self) -> int:
        return int(self.programs.shape[1])

    def changes_color(self, views: slice) -> bool:
        programs = self.programs[:, views]
        return bool(programs[..., :SLOTS].any() or programs[..., SIGMA:].any())


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """A stateless sampler that gives the `Plan` of any step, for a dataset of `count` images."""

    count: int
    batch_size: int
    groups: tuple[ViewGroup, ...]
    seed: int = 0
    order: str = "random"
    streams: int | None = None
    epochs: int | None = None  # The length of the training run. Nothing is read ahead beyond it.
    # The groups of related images from which the second view's image is drawn.
    partners: Groups | None = None
    rank: int = 0
    ranks: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.count // self.batch_size

    def plan(self, step: int) -> Plan:
        """Return the plan for this rank's contiguous slice of a step's global batch.

        Steps count from 0.
        """
        share = self.batch_size // self.ranks
        slots = np.arange(self.rank * share, (self.rank + 1) * share)
        plan = self._plan_of_images(step, slots)
        if self.partners is None:
            return plan
        draws = uniform(Purpose.PARTNER, self.seed, step, slots)
        files = np.stack([plan.ids, self.partners.partners(plan.ids, draws)], axis=1)
        return replace(_view_by_view(plan, files), group_ids=self.partners.ids(plan.ids))

    def _plan_of_images(self, step: int, slots: Ints) -> Plan:
        ids, runs = self._ids(step, slots), self._runs(step, slots)
        views = group_of_each_view(self.groups)
        # Each random number depends only on its place in this grid: [images, views, draws].
        grid = np.ix_(slots, np.arange(len(views)), np.arange(CROP_DRAWS + COLOR_DRAWS))
        draws = uniform(Purpose.AUGMENT, self.seed, step, *grid)
        crops = RandomCrops.of(draws[..., :CROP_DRAWS], views)
        programs = [
            color_programs(draws[:, number, CROP_DRAWS:], view.recipe, number)
            for number, view in enumerate(views)
        ]
        plan = Plan(ids, self.groups, crops, np.stack(programs, 1), runs=runs)
        if any(view.recipe.transform for view in views):
            plan = replace(plan, seeds=transform_seeds(self.seed, step, slots, len(views)))
        if not any(view.recipe.vflip_p or view.recipe.rot90_p for view in views):
            return plan
        draws = uniform(Purpose.TURN, self.seed, step, *grid[:2], np.arange(TURN_DRAWS))
        flags = [turns(draws[:, number], view.recipe) for number, view in enumerate(views)]
        return replace(plan, turns=np.stack(flags, 1))

    def _ids(self, step: int, slots: Ints) -> Ints:
        epoch, batch = divmod(step, self.steps_per_epoch)
        positions = batch * self.batch_size + slots
        if self.order == "shards" and self.streams:
            return stream_order(positions, self.count, self.seed, epoch, self.streams)
        return ORDERS[self.order](positions, self.count, self.seed, epoch)

    def _runs(self, step: int, slots: Ints) -> tuple[tuple[int, int], ...]:
        if not (self.order == "shards" and self.streams):
            return ()
        # Look less than one window ahead, so that the previous window has been read by the time
        # that the next one is fetched.
        ahead = int(_SHARE_AHEAD * window_size(self.count, self.streams) / self.batch_size)
        epochs = {each: each // self.steps_per_epoch for each in (step, step + ahead)}
        return tuple(
            (run, epoch)
            for each, epoch in epochs.items()
            if epoch != self.epochs
            for run in dict.fromkeys((self._ids(each, slots) // RUN_LENGTH).tolist())
        )


def _view_by_view(plan: Plan, files: Ints) -> Plan:
    """Return the plan with one row for each view, so that each view can come from its own file.

    `files` is `[images, views]`, and holds each view's sample number. The random draws are
    unchanged.
    """
    (group,) = plan.groups
    assert isinstance(plan.crops, RandomCrops)

    def apart(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(files.size, 1, -1)

    single = replace(group, count=1)
    crops = RandomCrops.of(apart(plan.crops.draws), [single])
    turns, seeds = (None if each is None else apart(each) for each in (plan.turns, plan.seeds))
    programs = apart(plan.programs)
    return Plan(files.ravel(), (single,), crops, programs, turns, plan.runs, seeds=seeds)


def centre_crop_plan(ids: range | Ints, share: float, size: int, bicubic: bool = False) -> Plan:
    """Return a plan for one centre crop of each sample in `ids`, with no augmentation.

    The crop spans the fraction `share` of the shorter side, and is resized to `size` x `size`.
    """
    no_programs = np.zeros((len(ids), 1, PROGRAM_LENGTH), np.float32)
    recipe = AugmentConfig(interpolation="bicubic" if bicubic else "bilinear")
    group = ViewGroup(count=1, size=size, recipe=recipe)
    return Plan(np.array(ids), (group,), CentreCrops(share), no_programs)
