"""The optimizer's pass, and the momentum update alone."""

from dataclasses import dataclass

import torch

from mocofast.kernels.check_cases.case import (
    FP32_TOLERANCE,
    TOLERANCE,
    Case,
    Expected,
    Noise,
    Tensors,
)
from mocofast.kernels.ema import ema_update_
from mocofast.kernels.sgd import SgdBuffers, SgdRule, sgd_reference_, sgd_step_


@dataclass(frozen=True, kw_only=True)
class SgdCase(Case):
    kernel = "sgd"
    _COUNT = 64 * 125  # Aligned as an encoder's weights are, and no whole number of blocks.
    _RULE = SgdRule(momentum=0.9, weight_decay=0.1, key_momentum=0.75)

    dtype: torch.dtype
    has_key_encoder: bool
    finite: bool

    def make_inputs(self, noise: Noise) -> Tensors:
        names = ["weights", "grad", "velocity", *(["key_weights"] if self.has_key_encoder else [])]
        inputs = {name: noise(self._COUNT) for name in names}
        if self.dtype != torch.float32:
            inputs["weights_copy"] = inputs["weights"].to(self.dtype)
            if self.has_key_encoder:
                inputs["key_copy"] = inputs["key_weights"].to(self.dtype)
        return inputs

    def _step(self, inputs: Tensors, in_triton: bool) -> Tensors:
        state = {name: tensor.clone() for name, tensor in inputs.items()}
        weights = state["weights"]
        update_ = sgd_step_ if in_triton else sgd_reference_
        update_(
            SgdBuffers._make(state.get(name) for name in SgdBuffers._fields),
            self._RULE,
            lr=weights.new_full((), 0.5),
            loss_scale=weights.new_full((), 2.0),
            finite=weights.new_full((), self.finite, dtype=torch.bool),
        )
        return state

    def run(self, inputs: Tensors) -> Tensors:
        return self._step(inputs, in_triton=True)

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        state = self._step(inputs, in_triton=False)
        return {name: Expected(tensor, TOLERANCE[tensor.dtype]) for name, tensor in state.items()}


@dataclass(frozen=True)
class EmaCase(Case):
    kernel = "ema"

    def make_inputs(self, noise: Noise) -> Tensors:
        return {"key": noise(9000), "query": noise(9000)}

    def run(self, inputs: Tensors) -> Tensors:
        key = inputs["key"].clone()
        ema_update_([key], [inputs["query"]], 0.75)
        return {"key": key}

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        return {"key": Expected(0.75 * inputs["key"] + 0.25 * inputs["query"], FP32_TOLERANCE)}
