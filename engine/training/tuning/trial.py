"""The tuner's trials: each checks and then times the run's real training step on a single rank."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.choices import STOCK_TORCH, Choices
from mocofast.engine.runtime.plan import Runtime, with_choices
from mocofast.engine.training.batch import Batch, BatchMaker
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning.comparison import Results, WrongResult, require_agreement
from mocofast.kernels.check_cases import untuned_convolutions
from mocofast.kernels.self_check import find_faults
from mocofast.kernels.warm_up import compile_ahead

_LEAST_ROUNDS, _LEAST_SECONDS = 3, 0.4


class Trials:
    """Checks and times the training step under different `Choices`, on this rank alone.

    `runtime` must have passed its self-check. Each trial must give the results of stock torch's
    step.
    """

    def __init__(self, config: Config, runtime: Runtime) -> None:
        ranks = runtime.ranks.size
        self._config = config.override(
            {
                "train.batch_size": config.train.batch_size // ranks,
                "moco.bn_group_size": config.images_in_a_group(ranks),
                "optim.weight_decay": 0.0,  # Weight decay would hide a missing gradient.
            }
        )
        self._runtime = replace(runtime, ranks=Ranks(runtime.device))
        self._checked = set(training_cases(self._config, self._runtime))
        self._make_batch = BatchMaker(self._config, self._runtime.ranks, steps_per_epoch=1)
        self._batch = self._varied_batch()
        self._plain: Results | None = None

    def seconds(self, choices: Choices) -> float:
        """Check the step with these `choices`, and return its median time in seconds.

        A wrong result raises `WrongResult`, and any other exception is passed on.
        """
        runtime = with_choices(self._runtime, choices, self._config)
        try:
            self._check_kernels(runtime)
            if self._plain is None:
                self._plain = self._plain_results()
                _free_memory()
            return self._check_and_time_step(runtime, self._plain)
        finally:
            _free_memory()

    def _check_kernels(self, runtime: Runtime) -> None:
        cases = training_cases(self._config, runtime)
        new = [c for c in cases if c.kernel in runtime.kernels and c not in self._checked]
        compile_ahead(new, runtime.device)
        for kernel, fault in find_faults(new, runtime.device).items():
            raise WrongResult(f"the kernel `{kernel}` failed its self-check: {fault}")
        self._checked.update(new)

    def _check_and_time_step(self, runtime: Runtime, plain: Results) -> float:
        step = _well_conditioned_step(self._config, runtime)
        with step_runner(step, self._make_batch) as run_step:
            run_step(self._batch)
            require_agreement(Results.of(step), plain, runtime.dtype)
            return _median_seconds(lambda: run_step(self._batch), runtime.device)

    def _plain_results(self) -> Results:
        """Return the reference results: those of stock torch's eager step in the same precision."""
        config = self._config
        if not config.moco.method.needs_whole_batch:
            # The reference step keeps more for its backward pass than the run's step does, and that
            # one may already fill the GPU. So it takes smaller micro-batches.
            images = max(config.images_in_a_group(1), config.images_at_a_time(1) // 2)
            config = config.override({"train.micro_batch_size": images})
        runtime = Runtime(self._runtime.ranks, self._runtime.dtype, choices=STOCK_TORCH)
        runtime = replace(runtime, recomputed_views=self._runtime.recomputed_views)
        step = _well_conditioned_step(config, runtime)
        with untuned_convolutions():
            step(self._batch)
        return Results.of(step)

    def _varied_batch(self) -> Batch:
        """Return a reproducible test batch, in which each view is a 3 x 3 grid of random colours.

        Images of plain noise all look alike to a network, and give no clear gradient.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            views = self._make_batch.random_views()
            for pixels in views.groups.values():
                count, each, size, _, channels = pixels.shape
                patches = F.interpolate(255 * torch.rand(count * each, channels, 3, 3), size=size)
                pixels.copy_(patches.to(torch.uint8).permute(0, 2, 3, 1).reshape(pixels.shape))
        batch = self._make_batch(views, 0)
        return batch._replace(rates=torch.full_like(batch.rates, 1e-3))


def _well_conditioned_step(config: Config, runtime: Runtime) -> TrainStep:
    """Return a `TrainStep` whose initial weights let two implementations' gradients be compared.

    A freshly initialised ResNet amplifies rounding until two correct gradients have little in
    common. So each block's residual branch starts small, as training would leave it.
    """
    step = TrainStep(config, runtime, config.train.batch_size)
    tensors = step.tensors()
    last_norm = "bn3" if any(".bn3." in name for name in tensors) else "bn2"
    weights = [name for name in tensors if name.startswith(("query.", "key."))]
    scales = [name for name in weights if name.endswith(f".{last_norm}.weight")]
    state = {name: torch.full_like(tensors[name], 0.05) for name in scales}
    for encoder in step.encoders.values():
        # The running statistics start at zero, so that after one step they reflect only the batch.
        encoder.running_statistics.zero_()
    # A loss scale of 256 is too small to overflow.
    state["loss_scale"] = torch.full_like(tensors["loss_scale"], 256)
    step.restore(state, allow_missing=True)
    return step


def _free_memory() -> None:
    """Release the memory of the previous trial's step, which the next trial needs."""
    gc.collect()
    torch.cuda.empty_cache()


def _median_seconds(work: Callable[[], None], device: torch.device) -> float:
    rounds: list[float] = []
    while len(rounds) < _LEAST_ROUNDS or sum(rounds) < _LEAST_SECONDS:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds)
