"""One training step. It never waits for the host, so it can be replayed as a CUDA graph."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.methods.batch import Batch
from mocofast.engine.methods.end_to_end import EndToEnd
from mocofast.engine.methods.mechanism import Mechanism
from mocofast.engine.methods.memory_bank import MemoryBank
from mocofast.engine.methods.moco import Moco
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.gradients import GradientSum
from mocofast.engine.optim.loss_scale import LossScale
from mocofast.engine.optim.optimizer import make_update
from mocofast.engine.runtime.plan import Runtime
from mocofast.errors import UsageError
from mocofast.kernels.sgd import SgdBuffers, SgdRule

MECHANISMS: dict[str, type[Mechanism]] = {
    "moco": Moco,
    "end_to_end": EndToEnd,
    "memory_bank": MemoryBank,
}
METERS = ("loss", "top1", "spread", "good_steps", "skipped_steps")
_BN_MOMENTUM = 0.1


class TrainStep:
    def __init__(self, config: Config, runtime: Runtime, samples: int) -> None:
        self.runtime = runtime
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.train.seed)
            encoder = Encoder(config.model, config.moco.dim)
            self.mechanism = MECHANISMS[config.moco.mechanism](encoder, config, runtime, samples)
        self._encoders = self.mechanism.encoders
        query, key = self._encoders["query"], self._encoders.get("key")

        statistics = sum(len(encoder.running) for encoder in self._encoders.values())
        self._gradients = GradientSum(query, 3 + statistics, runtime.ranks)
        self._velocity = torch.zeros_like(query.weights)
        follower = (key.weights, key.copy) if key else (None, None)
        self._update = make_update(
            runtime.optimizer,
            SgdBuffers(query.weights, self._gradients.grad, self._velocity, query.copy, *follower),
            SgdRule(config.optim.momentum, config.optim.weight_decay, config.moco.momentum),
        )
        self.loss_scale = LossScale(runtime.dtype == torch.float16, runtime.device)
        self.meters = query.weights.new_zeros(len(METERS))  # Sums since they were last zeroed.

    def __call__(self, batch: Batch) -> None:
        loss, top1, q = self.mechanism.contrast(batch)
        loss = loss * self.mechanism.views  # The symmetric loss is a sum.
        (loss * self.loss_scale.value / self.runtime.ranks.size).backward()

        with torch.no_grad():
            scores = torch.stack([loss, top1, q.var(0).sum()])
            encoders = self._encoders.values()
            scores, *moments = self._gradients.finish([scores, *(e.moments for e in encoders)])

            # The buffer is the same on all ranks, so they all commit everything, or nothing.
            finite = self._gradients.buffer.sum().isfinite()
            self._update(batch.lr.to(scores.dtype), self.loss_scale.value, finite)
            for encoder, new in zip(encoders, moments, strict=True):
                encoder.running.lerp_(torch.where(finite, new, encoder.running), _BN_MOMENTUM)
            self.mechanism.commit(finite)
            self.loss_scale.update(finite)
            self.meters += torch.cat([torch.where(finite, scores, 0), finite[None], ~finite[None]])

    def tensors(self) -> dict[str, Tensor]:
        """Live views of all that a checkpoint holds. Their names are in docs/formats.md."""
        groups = {role: encoder.tensors() for role, encoder in self._encoders.items()}
        groups["velocity"] = self._encoders["query"].named_views(self._velocity)
        named = {f"{role}.{name}": t for role, group in groups.items() for name, t in group.items()}
        return (
            named | self.mechanism.tensors() | self.loss_scale.tensors() | {"meters": self.meters}
        )

    def snapshot(self) -> dict[str, Tensor]:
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
        for encoder in self._encoders.values():
            encoder.refresh_copy()

    def copy_from_leader(self) -> None:
        """One seed can draw slightly different numbers on different processors."""
        if self.runtime.ranks.connected:
            weights = [encoder.weights for encoder in self._encoders.values()]
            for tensor in (*weights, *self.mechanism.tensors().values()):
                dist.broadcast(tensor, src=0)
            self.restore({}, allow_missing=True)
