"""The optimizer: its state, and its parameter groups, each a slice of the flat buffers."""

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
    has_key: bool  # Whether the key encoder has these parameters too. It has no predictor.
    rate: str  # The field of `Rates` that holds this parameter group's learning rate.


class Optimizer:
    """Updates the query encoder's weights, and in the same pass the key encoder's, by momentum."""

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
        """Return the parameter group that the parameter in `slot` belongs to.

        A group's parameters share a learning rate, and the key encoder has either all or none of
        them. They are adjacent in the flat buffers, so one kernel launch updates them.
        """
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
            # The key encoder's layout is the query encoder's without the predictor at its start.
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
        """Update both encoders from the gradients divided by `divisor`. Do nothing unless `finite`.

        `rates` holds the fields of `Rates`: the learning rates and the key encoder's 1 - momentum.
        """
        named = dict(zip(Rates._fields, rates.to(self._grad.dtype), strict=True))
        for group, update in self._updates.items():
            update(Scalars(named[group.rate], named["key_rate"], divisor, finite))
        if self._config.name == "adamw":
            self._steps += finite

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimizer's state as live views, under the names that a checkpoint uses."""
        named = {
            f"{kind}.{slot.name}": slot.view(moment)
            for kind, moment in self._moments.items()
            for slot in self._query.trained_slots
        }
        return named | ({"adamw_steps": self._steps} if self._config.name == "adamw" else {})
