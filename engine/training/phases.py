"""Managing a run's training step as the resolution grows. Only the current step is in memory."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from mocofast.base.own_code import is_own
from mocofast.data.labels.groups import Groups
from mocofast.data.sampling.sampler import Sampler
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.growth import Phase
from mocofast.engine.inputs import make_sampler
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch, BatchMaker
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.method_check import require_rules_kept
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.engine.training.tuning.tuner import START_UP_BUDGET_S, tuned_runtime


class Phases(ExitStack):
    """The owner of a run's training step, which rebuilds the step whenever the resolution grows.

    `step` holds the run's state. A change of resolution hands that state to a new step, as a resume
    would. Every resolution that is still to come is checked and tuned at the start, so that a
    failure comes then, and not hours later.
    """

    def __init__(self, config: Config, ranks: Ranks, samples: int, done: int = 0) -> None:
        super().__init__()
        if is_own(config.moco.mechanism):
            require_rules_kept(config, ranks.device, samples)
        self._config, self._ranks, self._samples = config, ranks, samples
        self.steps_per_epoch = samples // config.train.batch_size
        self.schedule = config.size_schedule(self.steps_per_epoch)
        self.make_batch = BatchMaker(config, ranks, self.steps_per_epoch)
        self.current = self.schedule.phase_of(done)
        sizes = [phase.size for phase in self.schedule.phases if phase.size >= self.current.size]
        budget_s = START_UP_BUDGET_S / len(sizes)
        self.runtimes = {n: tuned_runtime(config.at_size(n), ranks, budget_s) for n in sizes}
        # The GPU memory of the largest step. It stays 0 on a CPU, and if the graph that `start`
        # captures already reserves that memory.
        self.largest_step_bytes = 0
        is_eager_on_gpu = ranks.device.type == "cuda" and not self.runtimes[sizes[0]].cuda_graph
        if len(sizes) > 1 or is_eager_on_gpu:
            self._rehearse(sizes[-1])
        self.step = self._new_step(self.current.size)
        self.run_step: Callable[[Batch], None] = self.step

    @property
    def loader_runtime(self) -> Runtime:
        """The runtime for the loader, with only the kernels that passed at every resolution."""
        kernels = frozenset.intersection(*(each.kernels for each in self.runtimes.values()))
        return replace(self.step.runtime, kernels=kernels)

    def sampler(self, partners: Groups | None = None) -> Sampler:
        config = self._config.at_size(self.current.size)
        return make_sampler(config, self._samples, self._ranks, partners=partners)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self.runtimes.values() for note in each.notes))

    def describe(self) -> dict[str, str]:
        setup = self.step.runtime.describe()
        if self._config.train.growth:
            sizes = (
                f"{size} px from step {steps.start:,}" for size, _, steps in self.schedule.phases
            )
            setup["views"] = ", ".join(sizes)
        return setup

    def keep_choices(self) -> None:
        for size, runtime in self.runtimes.items():
            ChoiceStore(self._config.at_size(size), runtime).keep_for_run(runtime.choices)

    def start(self) -> None:
        """Make `run_step` ready, by capturing the step as a CUDA graph if the runtime uses one.

        The step's weights and other state must already be loaded.
        """
        self.run_step = self.enter_context(step_runner(self.step, self.make_batch))

    def change_to(self, phase: Phase) -> None:
        self.close()
        following = self._new_step(phase.size)
        following.restore(self.step.tensors())
        self.step, self.current = following, phase
        self.run_step = following  # Dropping the old function frees the old graph's input tensors.
        _free_memory()
        self.start()

    def _new_step(self, size: int) -> TrainStep:
        return TrainStep(self._config.at_size(size), self.runtimes[size], self._samples)

    def _rehearse(self, size: int) -> None:
        """Run one throwaway step on noise at resolution `size`, to show that it fits in memory."""
        with step_runner(self._new_step(size), self.make_batch) as run_step:
            run_step(self.make_batch(self.make_batch.random_views(size), 0))
            if self._ranks.device.type == "cuda":
                self.largest_step_bytes = torch.cuda.memory_reserved()
        del run_step
        _free_memory()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
