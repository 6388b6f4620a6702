"""Each optimizer's update of a slice of the flat buffers, in Triton, in torch or with apex."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from mocofast.engine.config import OptimConfig
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.optim.adamw import (
    EPSILON,
    SECOND_BETA,
    AdamState,
    adamw_reference_,
    adamw_step_,
)
from mocofast.kernels.optim.buffers import Buffers, Rule, Scalars, follow_weights_
from mocofast.kernels.optim.lars import LarsState, lars_reference_, lars_step_
from mocofast.kernels.optim.muon import MuonState, muon_reference_, muon_step_
from mocofast.kernels.optim.sgd import sgd_reference_, sgd_step_

Update = Callable[[Scalars], None]

# The state that each optimizer keeps for every weight, by its name in a checkpoint.
MOMENTS = {
    "sgd": ("velocity",),
    "lars": ("velocity",),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "muon": ("velocity",),
}


def _torch_sgd_(buffers: Buffers, scalars: Scalars, velocity: Tensor, rule: Rule) -> None:
    sgd(
        [buffers.weights],
        [buffers.grad],
        [velocity],
        momentum=rule.momentum,
        dampening=0.0,
        nesterov=False,
        **_fused_arguments(scalars, rule),
    )
    follow_weights_(buffers, scalars)


def _torch_adamw_(buffers: Buffers, scalars: Scalars, state: AdamState, rule: Rule) -> None:
    adamw(
        [buffers.weights],
        [buffers.grad],
        [state.exp_avg],
        [state.exp_avg_sq],
        [],
        [state.steps.float()],  # torch increments the count, so it gets a copy.
        capturable=True,
        amsgrad=False,
        beta1=rule.momentum,
        beta2=SECOND_BETA,
        eps=EPSILON,
        **_fused_arguments(scalars, rule),
    )
    follow_weights_(buffers, scalars)


def _fused_arguments(scalars: Scalars, rule: Rule) -> dict[str, Any]:
    return {
        "fused": True,
        "grad_scale": scalars.loss_scale.float(),
        "found_inf": (~scalars.finite).float(),
        "weight_decay": rule.weight_decay,
        "lr": scalars.lr,
        "maximize": False,
    }


def _apex_sgd(buffers: Buffers, velocity: Tensor, rule: Rule) -> Update:
    from apex.optimizers import FusedSGD  # apex is optional, and the user builds it.

    optimizer = FusedSGD(
        [buffers.weights], lr=0.0, momentum=rule.momentum, weight_decay=rule.weight_decay
    )
    optimizer.state[buffers.weights]["momentum_buffer"] = velocity

    def update(scalars: Scalars) -> None:
        if scalars.finite.item():
            optimizer.param_groups[0]["lr"] = scalars.lr.item()
            buffers.weights.grad = buffers.grad.div_(scalars.loss_scale)
            optimizer.step()
            follow_weights_(buffers, scalars)

    return update


_IMPLEMENTATIONS: dict[str, dict[str, Callable[[Buffers, Scalars, Any, Rule], None]]] = {
    "sgd": {"triton": sgd_step_, "fused": sgd_reference_, "torch": _torch_sgd_},
    "lars": {"triton": lars_step_, "fused": lars_reference_, "torch": lars_reference_},
    "adamw": {"triton": adamw_step_, "fused": adamw_reference_, "torch": _torch_adamw_},
    "muon": {"triton": muon_step_, "fused": muon_reference_, "torch": muon_reference_},
}


def make_update(
    config: OptimConfig,
    runtime: Runtime,
    *,
    buffers: Buffers,
    moments: Sequence[Tensor],
    steps: Tensor,
    shapes: Sequence[torch.Size],
) -> Update:
    """Return a function that applies one optimizer step to a slice of the flat buffers.

    `moments` is the optimizer's state for that slice, and `shapes` are the shapes of its
    parameters. `steps` counts the finite steps so far.
    """
    name, impl, rule = config.name, runtime.optimizer, Rule(config.momentum, config.weight_decay)
    if impl == "apex":
        return _apex_sgd(buffers, moments[0], rule)
    state: Tensor | LarsState | AdamState | MuonState = moments[0]
    if name == "lars":
        state = LarsState.for_shapes(moments[0], shapes)
    elif name == "adamw":
        state = AdamState(moments[0], moments[1], steps)
    elif name == "muon":
        state = MuonState.for_shapes(moments[0], shapes, config.vector_lr_scale, runtime.dtype)
    in_triton = name in runtime.kernels and impl == "fused"
    update_ = _IMPLEMENTATIONS[name]["triton" if in_triton else impl]
    return lambda scalars: update_(buffers, scalars, state, rule)
