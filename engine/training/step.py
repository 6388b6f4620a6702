"""One training step. It never waits for the host, so it can be replayed as a CUDA graph."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.methods.end_to_end import EndToEnd
from mocofast.engine.methods.fast_moco import FastMoco
from mocofast.engine.methods.mechanism import Contrast, Mechanism
from mocofast.engine.methods.memory_bank import MemoryBank
from mocofast.engine.methods.moco import Moco
from mocofast.engine.methods.moco_v3 import MocoV3
from mocofast.engine.metrics.meters import Meters, Scores
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.gradients import GradientSum
from mocofast.engine.optim.loss_scale import LossScale
from mocofast.engine.optim.optimizer import Optimizer
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch

MECHANISMS: dict[str, type[Mechanism]] = {
    "moco": Moco,
    "v3": MocoV3,
    "v3_shuffled": MocoV3,
    "fast_moco": FastMoco,
    "end_to_end": EndToEnd,
    "memory_bank": MemoryBank,
}
_BN_MOMENTUM = 0.1


class TrainStep:
    def __init__(
        self, config: Config, runtime: Runtime, samples: int, encoder: Encoder | None = None
    ) -> None:
        """By default, the `encoder` is drawn from the run's seed."""
        self.runtime, self.size = runtime, config.view_size
        self._max_grad_norm = config.optim.max_grad_norm
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.train.seed)
            encoder = encoder or Encoder(config)
            self.mechanism = MECHANISMS[config.moco.mechanism](encoder, config, runtime, samples)
        self._encoders = self.mechanism.encoders
        query, key = self._encoders["query"], self._encoders.get("key")

        # The scores and BatchNorm's statistics cross the ranks along with the gradients.
        statistics = sum(len(encoder.running_statistics) for encoder in self._encoders.values())
        self._gradients = GradientSum(query, len(Scores._fields) + statistics, runtime.ranks)
        self._optimizer = Optimizer(config.optim, runtime, query, key, self._gradients.grad)
        self.loss_scale = LossScale(dynamic=runtime.dtype == torch.float16, device=runtime.device)
        self.meters = Meters(query.weights.dtype, runtime.device)
        # Of the latest step, for the metrics. A graph's replay writes both in place.
        self.grad_norm, self.latest_keys = query.weights.new_zeros(()), torch.empty(0)
        self.is_updating = False  # If an error leaves it true, the state is half of a step's.

    def __call__(self, batch: Batch) -> None:
        mechanism, parts = self.mechanism, []
        count = len(mechanism.micro_batches)
        # The symmetric loss is the sum over both views, of a mean over all ranks' micro-batches.
        weight = mechanism.views / (count * self.runtime.ranks.size)
        for number, part in enumerate(mechanism.contrast(batch), start=1):
            scaled = part.loss * (weight * self.loss_scale.value.to(part.loss.dtype))
            self._gradients.accumulate(scaled, is_first=number == 1, is_last=number == count)
            parts.append(part)
        self._apply(batch, parts)

    @torch.no_grad()
    def _apply(self, batch: Batch, parts: list[Contrast]) -> None:
        """Everything after the backward passes: all of it takes effect, or none of it."""
        encoders, contrast = self._encoders.values(), self.mechanism.combine(batch, parts)
        loss = contrast.loss * self.mechanism.views
        own_scores = torch.stack(Scores(loss, contrast.top1, spread=contrast.q.var(0).sum()))
        own_statistics = [encoder.take_statistics() for encoder in encoders]
        scores, *statistics = self._gradients.finish([own_scores, *own_statistics])

        # The buffer is now the same on all ranks, so they all decide alike.
        finite = self._gradients.buffer.sum().isfinite()
        self.grad_norm = torch.linalg.vector_norm(self._gradients.grad) / self.loss_scale.value
        self.latest_keys = contrast.new_keys.detach()
        divisor = self.loss_scale.value
        if self._max_grad_norm:
            # Clipping needs no pass of its own, since the optimizer divides anyway.
            divisor = divisor * (self.grad_norm / self._max_grad_norm).nan_to_num().clamp_min(1)
        self.is_updating = True
        # The query encoder's update, and in the same pass the key encoder's momentum update.
        self._optimizer.step(batch.rates, divisor, finite)
        for encoder, new in zip(encoders, statistics, strict=True):
            running = encoder.running_statistics
            running.lerp_(torch.where(finite, new, running), _BN_MOMENTUM)
        self.mechanism.commit(contrast, finite)
        self.loss_scale.update(finite)
        self.meters.add(scores, finite)
        self.is_updating = False

    def tensors(self) -> dict[str, Tensor]:
        """Live views of all that a checkpoint holds. Their names are in docs/formats.md."""
        groups = {role: encoder.tensors() for role, encoder in self._encoders.items()}
        named = {f"{role}.{name}": t for role, group in groups.items() for name, t in group.items()}
        named |= self._optimizer.tensors() | self.mechanism.tensors() | self.loss_scale.tensors()
        return named | {"meters": self.meters.tensor}

    def snapshot(self) -> dict[str, Tensor]:
        """Copies of `tensors()`, on the host."""
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.tensors().items()
        }

    def restore(self, saved: Mapping[str, Tensor], allow_missing: bool = False) -> None:
        """Copy in place, as a captured graph needs. What is missing, if allowed, stays as it is."""
        live = self.tensors()
        problems = {
            "unknown": [name for name in saved if name not in live],
            "missing": [name for name in live if name not in saved and not allow_missing],
            "of another shape": [n for n in saved if n in live and saved[n].shape != live[n].shape],
        }
        for problem, names in problems.items():
            if names:
                raise UsageError(
                    f"The stored weights do not fit this model. Tensors that are {problem}: "
                    f"{len(names)}, such as {names[0]}. Use a checkpoint as mocofast wrote it."
                )
        for name, tensor in saved.items():
            live[name].copy_(tensor)
        self.loss_scale.bad_streak.zero_()
        self._refresh_copies()

    def copy_from_leader(self) -> None:
        """One seed can draw slightly different numbers on different processors."""
        if self.runtime.ranks.connected:
            weights = [encoder.weights for encoder in self._encoders.values()]
            for tensor in (*weights, *self.mechanism.tensors().values()):
                dist.broadcast(tensor, src=0)
            self._refresh_copies()

    def _refresh_copies(self) -> None:
        for encoder in self._encoders.values():
            encoder.refresh_copy()
