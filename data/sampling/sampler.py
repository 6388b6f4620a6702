"""What each step loads, as a function of the seed and the step alone."""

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
    """One rank's share of a batch. `programs` is `[images, views, PROGRAM_LENGTH]`."""

    ids: Ints
    groups: tuple[ViewGroup, ...]
    crops: RandomCrops | CentreCrops
    programs: NDArray[np.float32]
    turns: NDArray[np.bool_] | None = None  # [images, views, 3]
    # The runs of neighbours, each with its epoch, that this batch and a later one draw on.
    runs: tuple[tuple[int, int], ...] = ()
    # With these, each view has a file, and so a row, of its own: an image's, then its partner's.
    group_ids: Ints | None = None
    seeds: Ints | None = None  # [images, views, 3], if a recipe has the user's transform.

    @property
    def views(self) -> int:
        return int(self.programs.shape[1])

    def changes_color(self, views: slice) -> bool:
        programs = self.programs[:, views]
        return bool(programs[..., :SLOTS].any() or programs[..., SIGMA:].any())


@dataclass(frozen=True, kw_only=True)
class Sampler:
    count: int
    batch_size: int
    groups: tuple[ViewGroup, ...]
    seed: int = 0
    order: str = "random"
    streams: int | None = None
    epochs: int | None = None  # Nothing is read ahead beyond them.
    partners: Groups | None = None  # For the second view.
    rank: int = 0
    ranks: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.count // self.batch_size

    def plan(self, step: int) -> Plan:
        """This rank's consecutive share of the global batch. Steps count from 0."""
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
        # Each number depends only on its place in this grid: [images, views, draws].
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
        # Less than a window ahead, so that the last one has been read when the next one comes.
        ahead = int(_SHARE_AHEAD * window_size(self.count, self.streams) / self.batch_size)
        epochs = {each: each // self.steps_per_epoch for each in (step, step + ahead)}
        return tuple(
            (run, epoch)
            for each, epoch in epochs.items()
            if epoch != self.epochs
            for run in dict.fromkeys((self._ids(each, slots) // RUN_LENGTH).tolist())
        )


def _view_by_view(plan: Plan, files: Ints) -> Plan:
    """The same views with the same draws, each from its own of the `files` `[images, views]`."""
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
    """One unaugmented view of each of these samples."""
    no_programs = np.zeros((len(ids), 1, PROGRAM_LENGTH), np.float32)
    recipe = AugmentConfig(interpolation="bicubic" if bicubic else "bilinear")
    group = ViewGroup(count=1, size=size, recipe=recipe)
    return Plan(np.array(ids), (group,), CentreCrops(share), no_programs)
