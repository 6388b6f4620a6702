"""One SGD update in three implementations, over the same flat buffers."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.optim.sgd import sgd

from mocofast.kernels.sgd import SgdBuffers, SgdRule, follow_weights_, sgd_reference_, sgd_step_

# Takes the learning rate, the loss scale and the "all finite" flag, each a scalar on the device.
Update = Callable[[Tensor, Tensor, Tensor], None]


def _torch_step_(
    buffers: SgdBuffers, rule: SgdRule, lr: Tensor, loss_scale: Tensor, finite: Tensor
) -> None:
    sgd(
        [buffers.weights],
        [buffers.grad],
        [buffers.velocity],
        fused=True,
        grad_scale=loss_scale.float(),
        found_inf=(~finite).float(),
        weight_decay=rule.weight_decay,
        momentum=rule.momentum,
        lr=lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )
    follow_weights_(buffers, rule, finite)


def _apex_update(buffers: SgdBuffers, rule: SgdRule) -> Update:
    from apex.optimizers import FusedSGD  # Optional, and built by the user.

    optimizer = FusedSGD(
        [buffers.weights], lr=0.0, momentum=rule.momentum, weight_decay=rule.weight_decay
    )
    optimizer.state[buffers.weights]["momentum_buffer"] = buffers.velocity

    def update(lr: Tensor, loss_scale: Tensor, finite: Tensor) -> None:
        if finite.item():
            optimizer.param_groups[0]["lr"] = lr.item()
            buffers.weights.grad = buffers.grad.div_(loss_scale)
            optimizer.step()
            follow_weights_(buffers, rule, finite)

    return update


def make_update(impl: str, buffers: SgdBuffers, rule: SgdRule, in_triton: bool) -> Update:
    if impl == "apex":
        return _apex_update(buffers, rule)
    if impl == "fused":
        return partial(sgd_step_ if in_triton else sgd_reference_, buffers, rule)
    return partial(_torch_step_, buffers, rule)
