"""What each step loads, as a function of the seed and the step alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import AugmentConfig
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
from mocofast.kernels.color_reference import PROGRAM_LENGTH, SIGMA, SLOTS

_SHARE_AHEAD = 0.7


@dataclass(frozen=True)
class Plan:
    """One rank's share of a batch. `programs` is `[images, views, PROGRAM_LENGTH]`."""

    ids: Ints
    crops: RandomCrops | CentreCrops
    programs: NDArray[np.float32]
    turns: NDArray[np.bool_] | None = None  # [images, views, 3]
    # The runs of neighbours, each with its epoch, that this batch and a later one draw on.
    runs: tuple[tuple[int, int], ...] = ()

    @property
    def views(self) -> int:
        return int(self.programs.shape[1])

    @property
    def changes_color(self) -> bool:
        operations, blur_and_solarize = self.programs[..., :SLOTS], self.programs[..., SIGMA:]
        return bool(operations.any() or blur_and_solarize.any())


@dataclass(frozen=True, kw_only=True)
class Sampler:
    count: int
    batch_size: int
    augment: AugmentConfig
    seed: int = 0
    order: str = "random"
    streams: int | None = None
    epochs: int | None = None  # Nothing is read ahead beyond them.
    views: int = 2
    rank: int = 0
    ranks: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.count // self.batch_size

    def plan(self, step: int) -> Plan:
        """This rank's consecutive share of the global batch. Steps count from 0."""
        share = self.batch_size // self.ranks
        slots = np.arange(self.rank * share, (self.rank + 1) * share)
        ids, runs = self._ids(step, slots), self._runs(step, slots)
        # Each number depends only on its place in this grid: [images, views, draws].
        grid = np.ix_(slots, np.arange(self.views), np.arange(CROP_DRAWS + COLOR_DRAWS))
        draws = uniform(Purpose.AUGMENT, self.seed, step, *grid)
        crops = RandomCrops(draws[..., :CROP_DRAWS], self.augment.min_area, self.augment.flip_p)
        of_views = enumerate(draws[..., CROP_DRAWS:].swapaxes(0, 1))
        programs = np.stack(
            [color_programs(each, self.augment, view) for view, each in of_views], 1
        )
        if not (self.augment.vflip_p or self.augment.rot90_p):
            return Plan(ids, crops, programs, runs=runs)
        draws = uniform(Purpose.TURN, self.seed, step, *grid[:2], np.arange(TURN_DRAWS))
        return Plan(ids, crops, programs, turns(draws, self.augment), runs)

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


def centre_crop_plan(ids: range | Ints, share: float) -> Plan:
    """One unaugmented view of each of these samples."""
    no_programs = np.zeros((len(ids), 1, PROGRAM_LENGTH), np.float32)
    return Plan(np.array(ids), CentreCrops(share), no_programs)
