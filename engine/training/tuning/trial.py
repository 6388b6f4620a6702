"""One candidate's trial: the run's real step on this rank alone, checked and then timed."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import Batch, BatchMaker
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.plan import Runtime, with_choices
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.engine.training.step import TrainStep
from mocofast.kernels.self_check import find_faults

_LEAST_ROUNDS, _LEAST_SECONDS = 3, 0.4
# Between two correct steps, by the activations' dtype. The kernels' own checks are far tighter.
_STATISTICS_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 1e-4}
_GRADIENT_TOLERANCE = {torch.bfloat16: 0.5, torch.float16: 0.2, torch.float32: 0.05}


class WrongResult(Exception):
    pass


class Trials:
    """`runtime` has passed its self-check. Each later trial must give the first one's results."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        ranks = runtime.ranks.size
        self._config = config.override(
            {
                "train.batch_size": config.train.batch_size // ranks,
                "moco.bn_group_size": config.images_in_a_group(ranks),
            }
        )
        self._runtime = replace(runtime, ranks=Ranks(runtime.device))
        self._checked = set(training_cases(self._config, self._runtime))
        self._make_batch = BatchMaker(self._config, self._runtime.ranks, steps_per_epoch=1)
        self._batch = self._varied_batch()
        self._first_results: dict[str, Tensor] | None = None

    def seconds(self, choices: Choices) -> float:
        """The time of one step. It raises whatever goes wrong."""
        runtime = with_choices(self._runtime, choices, self._config)
        try:
            self._check_kernels(runtime)
            return self._check_and_time_step(runtime)
        finally:
            gc.collect()  # The next step needs this one's memory.
            torch.cuda.empty_cache()

    def _check_kernels(self, runtime: Runtime) -> None:
        cases = training_cases(self._config, runtime)
        new = [c for c in cases if c.kernel in runtime.kernels and c not in self._checked]
        for kernel, fault in find_faults(new, runtime.device).items():
            raise WrongResult(f"the kernel `{kernel}` failed its self-check: {fault}")
        self._checked.update(new)

    def _check_and_time_step(self, runtime: Runtime) -> float:
        step = TrainStep(self._config, runtime, self._config.train.batch_size)
        _calm(step)
        with step_runner(step, self._make_batch) as run_step:
            run_step(self._batch)
            self._compare(_results(step))
            return _median_seconds(lambda: run_step(self._batch), runtime.device)

    def _compare(self, results: dict[str, Tensor]) -> None:
        if self._first_results is None:
            self._first_results = results
        for name, wanted in self._first_results.items():
            tolerances = _GRADIENT_TOLERANCE if name == "gradient" else _STATISTICS_TOLERANCE
            gap = float((results[name] - wanted).norm() / wanted.norm())
            allowed = tolerances[self._runtime.dtype]
            if not gap <= allowed:
                raise WrongResult(f"its {name} is off by {gap:.1e}, where {allowed:.0e} is allowed")

    def _varied_batch(self) -> Batch:
        """Patches of colour. Plain noise looks alike to a network, and leaves no clear gradient."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            views = self._make_batch.noise()
            count, _, size, _, _ = views.pixels.shape
            patches = F.interpolate(255 * torch.rand(2 * count, 3, 3, 3), size=size)
        pixels = patches.to(torch.uint8).permute(0, 2, 3, 1).reshape(views.pixels.shape)
        batch = self._make_batch(views._replace(pixels=pixels.to(self._runtime.device)), 0)
        return batch._replace(rates=torch.full_like(batch.rates, 1e-3))


def _calm(step: TrainStep) -> None:
    """A fresh ResNet blows rounding up until two correct gradients have little in common.

    So each block's own branch starts small, as training would leave it.
    """
    tensors = step.tensors()
    last_norm = "bn3" if any(".bn3." in name for name in tensors) else "bn2"
    weights = [name for name in tensors if name.startswith(("query.", "key."))]
    scales = [name for name in weights if name.endswith(f".{last_norm}.weight")]
    state = {name: torch.full_like(tensors[name], 0.05) for name in scales}
    for encoder in step.mechanism.encoders.values():
        encoder.running_statistics.zero_()  # So that they come to show the batch's alone.
    state["loss_scale"] = torch.full_like(tensors["loss_scale"], 256)  # Too small to overflow.
    step.restore(state, allow_missing=True)


def _results(step: TrainStep) -> dict[str, Tensor]:
    """After a first step, the optimizer's first moment is in proportion to the gradient."""
    moments = [t for n, t in step.tensors().items() if n.startswith(("velocity.", "exp_avg."))]
    results = {
        "loss": torch.tensor(step.meters.read().loss),
        "gradient": torch.cat([moment.flatten() for moment in moments]).cpu(),
    }
    statistics = torch.cat([each.running_statistics for each in step.mechanism.encoders.values()])
    return results | ({"BatchNorm statistics": statistics.cpu()} if len(statistics) else {})


def _median_seconds(work: Callable[[], None], device: torch.device) -> float:
    rounds: list[float] = []
    while len(rounds) < _LEAST_ROUNDS or sum(rounds) < _LEAST_SECONDS:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds)
