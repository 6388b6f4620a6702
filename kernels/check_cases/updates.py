"""The start-up check cases for the optimizer kernels and the key encoder's momentum update."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from mocofast.kernels.check_cases.case import FP32_TOLERANCE, TOLERANCE, Case, Noise
from mocofast.kernels.comparison import Expected, Tensors
from mocofast.kernels.ema import ema_update_
from mocofast.kernels.optim.adamw import AdamState, adamw_reference_, adamw_step_
from mocofast.kernels.optim.buffers import Buffers, Rule, Scalars
from mocofast.kernels.optim.lars import LarsState, lars_reference_, lars_step_
from mocofast.kernels.optim.matrix_batches import MatrixBatches, pack, unpack_
from mocofast.kernels.optim.muon import MuonState, muon_reference_, muon_step_
from mocofast.kernels.optim.sgd import sgd_reference_, sgd_step_

# These parameter shapes are aligned as an encoder's weights are, and their total size is not a
# whole number of kernel blocks.
_SHAPES = [torch.Size(shape) for shape in ((4200, 64), (192,), (3, 64, 3, 3))]
_RULE = Rule(momentum=0.9, weight_decay=0.1)


@dataclass(frozen=True, kw_only=True)
class _OptimizerCase(Case):
    moments: ClassVar[tuple[str, ...]] = ("velocity",)

    dtype: torch.dtype
    has_key_encoder: bool
    finite: bool

    @abstractmethod
    def _update_(self, buffers: Buffers, scalars: Scalars, state: Tensors, in_triton: bool) -> None:
        pass

    def make_inputs(self, noise: Noise) -> Tensors:
        names = [
            "weights",
            "grad",
            *self.moments,
            *(["key_weights"] if self.has_key_encoder else []),
        ]
        inputs = {name: noise(sum(shape.numel() for shape in _SHAPES)) for name in names}
        if self.dtype != torch.float32:
            # An update may be smaller than the rounding of the 16-bit copies. So copies that the
            # kernel must write start as 0, which makes a missing write show.
            kept = 0 if self.finite else 1
            inputs["weights_copy"] = (kept * inputs["weights"]).to(self.dtype)
            if self.has_key_encoder:
                inputs["key_copy"] = (kept * inputs["key_weights"]).to(self.dtype)
        return inputs

    def _step(self, inputs: Tensors, in_triton: bool) -> Tensors:
        state = {name: tensor.clone() for name, tensor in inputs.items()}
        weights = state["weights"]
        scalars = Scalars(
            lr=weights.new_full((), 0.5),
            key_rate=weights.new_full((), 0.25),
            loss_scale=weights.new_full((), 2.0),
            finite=weights.new_full((), self.finite, dtype=torch.bool),
        )
        self._update_(Buffers._make(map(state.get, Buffers._fields)), scalars, state, in_triton)
        return state

    def run(self, inputs: Tensors) -> Tensors:
        return self._step(inputs, in_triton=True)

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        state = self._step(inputs, in_triton=False)
        return {name: Expected(tensor, TOLERANCE[tensor.dtype]) for name, tensor in state.items()}


class SgdCase(_OptimizerCase):
    kernel = "sgd"

    def _update_(self, buffers: Buffers, scalars: Scalars, state: Tensors, in_triton: bool) -> None:
        (sgd_step_ if in_triton else sgd_reference_)(buffers, scalars, state["velocity"], _RULE)


class LarsCase(_OptimizerCase):
    kernel = "lars"

    def make_inputs(self, noise: Noise) -> Tensors:
        """Return random optimizer inputs, with the gradient and the velocity divided by 1000.

        LARS scales an update to a thousandth of the weights' norm. An error in it would not show
        beside a larger velocity.
        """
        inputs = super().make_inputs(noise)
        return inputs | {name: inputs[name] / 1000 for name in ("grad", "velocity")}

    def _update_(self, buffers: Buffers, scalars: Scalars, state: Tensors, in_triton: bool) -> None:
        lars = LarsState.for_shapes(state["velocity"], _SHAPES)
        (lars_step_ if in_triton else lars_reference_)(buffers, scalars, lars, _RULE)


class AdamwCase(_OptimizerCase):
    kernel = "adamw"
    moments = ("exp_avg", "exp_avg_sq")

    def make_inputs(self, noise: Noise) -> Tensors:
        inputs = super().make_inputs(noise)
        return inputs | {"exp_avg_sq": (inputs["exp_avg_sq"].square() + 0.1) / 100}

    def _update_(self, buffers: Buffers, scalars: Scalars, state: Tensors, in_triton: bool) -> None:
        steps = scalars.lr.new_full((), 2, dtype=torch.int64)
        adam = AdamState(state["exp_avg"], state["exp_avg_sq"], steps)
        (adamw_step_ if in_triton else adamw_reference_)(buffers, scalars, adam, _RULE)


class MuonCase(_OptimizerCase):
    kernel = "muon"

    def make_inputs(self, noise: Noise) -> Tensors:
        """Return random optimizer inputs, with the weights and their copies divided by 64.

        An orthogonalised update has small entries, and larger weights would hide an error in it.
        """
        inputs = super().make_inputs(noise)
        return {
            name: t / 64 if name.endswith(("weights", "copy")) else t for name, t in inputs.items()
        }

    def _step(self, inputs: Tensors, in_triton: bool) -> Tensors:
        """Take one Muon step on a copy of `inputs`, and return the buffers to compare.

        Muon uses the gradient's buffer as scratch space. A step that is skipped as non-finite
        leaves nothing useful there, so that buffer is then left out.
        """
        state = super()._step(inputs, in_triton)
        return {name: t for name, t in state.items() if self.finite or name != "grad"}

    def _update_(self, buffers: Buffers, scalars: Scalars, state: Tensors, in_triton: bool) -> None:
        # The matrix products run in fp32, since their rounding in 16 bits would hide a kernel's
        # error.
        muon = MuonState.for_shapes(state["velocity"], _SHAPES, 0.03, torch.float32)
        (muon_step_ if in_triton else muon_reference_)(buffers, scalars, muon, _RULE)


@dataclass(frozen=True)
class MuonPackingCase(Case):
    """A check of the kernels that pack Muon's matrices into padded batches and unpack them.

    It covers the 16-bit dtypes, which `MuonCase` does not use.
    """

    kernel = "muon"
    shapes: ClassVar = {"tall": (200, 70), "wide": (3, 576)}

    dtype: torch.dtype

    def make_inputs(self, noise: Noise) -> Tensors:
        return {name: noise(*shape) for name, shape in self.shapes.items()}

    def run(self, inputs: Tensors) -> Tensors:
        tall, wide = inputs["tall"], inputs["wide"]
        starts = {self.shapes["tall"]: [0], self.shapes["wide"]: [tall.numel()]}
        batches = MatrixBatches.of(starts, tall.device)
        directions = torch.cat([tall.flatten(), wide.flatten()])
        packed = pack(directions, batches, self.dtype)
        unpack_(directions, packed, batches)
        return {
            "tall": directions[: tall.numel()].view_as(tall),
            "wide": directions[tall.numel() :].view_as(wide),
            "sum of squares": packed.float().square().sum(),  # The padding must add nothing.
        }

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        tall, wide = inputs["tall"], inputs["wide"]
        values = {
            "tall": tall / tall.norm() * (tall.shape[0] / tall.shape[1]) ** 0.5,
            "wide": wide / wide.norm(),
            "sum of squares": tall.new_full((), 2),
        }
        return {name: Expected(tensor, TOLERANCE[self.dtype]) for name, tensor in values.items()}


OPTIMIZER_CASES: dict[str, type[SgdCase | LarsCase | AdamwCase | MuonCase]] = {
    "sgd": SgdCase,
    "lars": LarsCase,
    "adamw": AdamwCase,
    "muon": MuonCase,
}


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
