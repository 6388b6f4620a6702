"""One training step. It never waits for the host, so it can be replayed as a CUDA graph."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.metrics.meters import MOST_NAMED, Meters, Scores
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.gradients import GradientSum
from mocofast.engine.optim.loss_scale import LossScale
from mocofast.engine.optim.optimizer import Optimizer
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch
from mocofast.engine.training.method_step import Update
from mocofast.engine.training.networks import Networks

_BN_MOMENTUM = 0.1


class TrainStep:
    def __init__(
        self, config: Config, runtime: Runtime, samples: int, encoder: Encoder | None = None
    ) -> None:
        """Build the networks and the optimizer, for a dataset of `samples` images.

        If no `encoder` is given, a new one is initialised from the run's seed.
        """
        self.runtime, self.size = runtime, config.view_size
        self._max_grad_norm = config.optim.max_grad_norm
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.train.seed)
            encoder = encoder or Encoder(config)
            self.networks = Networks(encoder, config, runtime, samples)
        self.method, self.encoders = self.networks.method, self.networks.encoders
        query, key = self.encoders["query"], self.encoders.get("key")

        # The scores and BatchNorm's statistics cross the ranks along with the gradients.
        statistics = sum(len(encoder.running_statistics) for encoder in self.encoders.values())
        extra = len(Scores._fields) + MOST_NAMED + statistics
        self._gradients = GradientSum(query, extra, runtime.ranks)
        self._optimizer = Optimizer(config.optim, runtime, query, key, self._gradients.grad)
        self.loss_scale = LossScale(dynamic=runtime.dtype == torch.float16, device=runtime.device)
        self.meters = Meters(query.weights.dtype, runtime.device)
        # The latest step's gradient norm and keys, for the metrics. A graph's replay writes both in
        # place.
        self.grad_norm, self.latest_keys = query.weights.new_zeros(()), torch.empty(0)
        self.is_updating = False  # If an error leaves this true, the state is only partly updated.

    def __call__(self, batch: Batch) -> None:
        whole, totals, named = Update(self.networks, batch), [], []
        count = len(whole.parts)
        weight = 1 / (count * self.runtime.ranks.size)  # For the mean over all micro-batches.
        for number, part in enumerate(whole.parts, start=1):
            losses = self.method.losses(part)
            named.append(self.meters.named(losses, part.logged))
            totals.append(total := reduce(torch.add, losses.values()))
            scaled = total * (weight * self.loss_scale.value.to(total.dtype))
            self._gradients.accumulate(scaled, is_first=number == 1, is_last=number == count)
        with torch.no_grad():
            self.method.update(whole)
            self._apply(batch, whole, self._scores(whole, totals, named))

    def _scores(self, whole: Update, totals: list[Tensor], named: list[list[Tensor]]) -> Tensor:
        """Return one vector of this rank's `Scores`, then its named losses and logged values."""

        def mean(of_parts: Sequence[Tensor]) -> Tensor:
            return of_parts[0] if len(of_parts) == 1 else torch.stack(list(of_parts)).mean()

        loss, q = mean(totals), whole.own_queries.flatten(0, 1)
        hits = [part.top1 for part in whole.parts if part.top1 is not None]
        self.meters.has_top1 = bool(hits)
        self.latest_keys = (whole.all_keys() if self.method.keys_from else q).detach()
        spread = (q if self.method.unit_length else F.normalize(q)).var(0).sum()
        scores = Scores(loss, mean(hits) if hits else torch.zeros_like(loss), spread)
        return torch.stack([*scores, *map(mean, zip(*named, strict=True))])

    def _apply(self, batch: Batch, whole: Update, own_scores: Tensor) -> None:
        """Finish a step after its backward passes, by updating the weights and all other state.

        The weights, BatchNorm's running statistics and the method's state all change together. If
        any value is not finite, none of them changes.
        """
        encoders = self.encoders.values()
        own_statistics = [encoder.take_statistics() for encoder in encoders]
        scores, *statistics = self._gradients.finish([own_scores, *own_statistics])

        # The buffer is now the same on all ranks, so they all decide alike.
        finite = self._gradients.buffer.sum().isfinite()
        self.grad_norm = torch.linalg.vector_norm(self._gradients.grad) / self.loss_scale.value
        divisor = self.loss_scale.value
        if self._max_grad_norm:
            # Clipping needs no pass of its own, since the optimizer divides anyway.
            divisor = divisor * (self.grad_norm / self._max_grad_norm).nan_to_num().clamp_min(1)
        self.is_updating = True
        # One pass updates the query encoder and makes the key encoder's momentum update.
        self._optimizer.step(batch.rates, divisor, finite)
        for encoder, new in zip(encoders, statistics, strict=True):
            running = encoder.running_statistics
            running.lerp_(torch.where(finite, new, running), _BN_MOMENTUM)
        whole.commit(finite)
        self.loss_scale.update(finite)
        self.meters.add(scores, finite)
        self.is_updating = False

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor that a checkpoint stores, by name, as live views and not copies.

        docs/formats.md lists the names.
        """
        groups = {role: encoder.tensors() for role, encoder in self.encoders.items()}
        named = {f"{role}.{name}": t for role, group in groups.items() for name, t in group.items()}
        named |= self._optimizer.tensors() | self.loss_scale.tensors() | self.meters.tensors()
        if taken := named.keys() & self.networks.state.keys():
            raise UsageError(f"Checkpoints already have a `{min(taken)}`. Rename that attribute.")
        return named | self.networks.state

    def snapshot(self) -> dict[str, Tensor]:
        """Return copies on the CPU of all tensors that a checkpoint stores, by name."""
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.tensors().items()
        }

    def restore(self, saved: Mapping[str, Tensor], allow_missing: bool = False) -> None:
        """Load the `saved` tensors into the step's state, in place, as a captured graph requires.

        With `allow_missing`, a tensor that `saved` lacks keeps its present value.
        """
        live = self.tensors()
        saved = {"named_meters": torch.zeros(MOST_NAMED), **saved}  # Earlier releases stored none.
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
        """Broadcast rank 0's weights and method state to all ranks.

        This is needed because one seed can give slightly different numbers on different processors.
        """
        if self.runtime.ranks.connected:
            weights = [encoder.weights for encoder in self.encoders.values()]
            for tensor in (*weights, *self.networks.state.values()):
                dist.broadcast(tensor, src=0)
            self._refresh_copies()

    def _refresh_copies(self) -> None:
        for encoder in self.encoders.values():
            encoder.refresh_copy()
