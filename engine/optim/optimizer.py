"""The optimizer: its state, and its groups of parameters, each a span of the flat buffers."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.engine.config import OptimConfig
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.flat_layout import Slot
from mocofast.engine.optim.schedule import Rates
from mocofast.engine.optim.updates import MOMENTS, Update, make_update
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.optim.buffers import Buffers, Scalars


class _Group(NamedTuple):
    has_key: bool  # The key encoder has no predictor.
    rate: str  # Its field of `Rates`.


class Optimizer:
    """It updates the query encoder, and in the same pass moves the key encoder by momentum."""

    def __init__(
        self,
        config: OptimConfig,
        runtime: Runtime,
        query: FlatEncoder,
        key: FlatEncoder | None,
        grad: Tensor,
    ) -> None:
        self._config, self._runtime = config, runtime
        self._query, self._key, self._grad = query, key, grad
        self._moments = {name: torch.zeros_like(grad) for name in MOMENTS[config.name]}
        self._steps = grad.new_zeros((), dtype=torch.int64)
        groups = groupby(query.trained_slots, self._group_of)
        self._updates = {group: self._make_update(group, list(slots)) for group, slots in groups}

    def _group_of(self, slot: Slot) -> _Group:
        """Neighbours that are treated alike make one group, and so one launch."""
        has_own_rate = {
            "backbone": self._config.backbone_has_own_rate,
            "predictor": self._config.constant_predictor_lr,
        }
        return _Group(
            has_key=self._key is not None and slot.part != "predictor",
            rate=f"{slot.part}_lr" if has_own_rate.get(slot.part) else "lr",
        )

    def _make_update(self, group: _Group, slots: list[Slot]) -> Update:
        start, end = slots[0].start, slots[-1].end
        key_weights = key_copy = None
        if self._key and group.has_key:
            # Its layout is the end of the query encoder's.
            offset = len(self._query.weights) - len(self._key.weights)
            key_weights, key_copy = self._key.span(start - offset, end - offset)
        weights, copy = self._query.span(start, end)
        return make_update(
            self._config,
            self._runtime,
            buffers=Buffers(weights, self._grad[start:end], copy, key_weights, key_copy),
            moments=[moment[start:end] for moment in self._moments.values()],
            steps=self._steps,
            shapes=[slot.shape for slot in slots],
        )

    def step(self, rates: Tensor, divisor: Tensor, finite: Tensor) -> None:
        """`rates` holds the fields of `Rates`, and the gradients are divided by `divisor`.

        Nothing changes unless `finite`.
        """
        named = dict(zip(Rates._fields, rates.to(self._grad.dtype), strict=True))
        for group, update in self._updates.items():
            update(Scalars(named[group.rate], named["key_rate"], divisor, finite))
        if self._config.name == "adamw":
            self._steps += finite

    def tensors(self) -> dict[str, Tensor]:
        """Live views of its state, under a checkpoint's names."""
        named = {
            f"{kind}.{slot.name}": slot.view(moment)
            for kind, moment in self._moments.items()
            for slot in self._query.trained_slots
        }
        return named | ({"adamw_steps": self._steps} if self._config.name == "adamw" else {})
