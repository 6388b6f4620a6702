"""Synchronising BatchNorm over all ranks, as the MoCo paper prescribes for fine-tuning."""

from torch import Tensor, nn

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.models.pretraining_layers import BATCH_NORMS
from mocofast.kernels.batch_norm.general import grouped_batch_norm


def synchronize_batch_norm(model: nn.Module, ranks: Ranks) -> nn.Module:
    if ranks.size == 1:
        return model
    if ranks.device.type == "cuda":
        # Unlike torch's converter, timm's keeps the activation that its BatchNorm layers contain.
        from timm.layers import convert_sync_batchnorm

        converted: nn.Module = convert_sync_batchnorm(model)
        return converted
    for name, module in list(model.named_modules()):
        if isinstance(module, BATCH_NORMS):
            model.set_submodule(name, _Synchronised(module, ranks))
    return model


class _Synchronised(nn.BatchNorm2d):
    """A BatchNorm layer that is synchronised over CPU ranks, which torch's SyncBatchNorm refuses.

    Every rank must hold the same number of samples.
    """

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d, ranks: Ranks) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum or 0.1, norm.affine)
        self.drop, self.act = (getattr(norm, name, nn.Identity()) for name in ("drop", "act"))
        self.load_state_dict(norm.state_dict(), assign=True)
        self.train(norm.training)
        self._ranks = ranks

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept inputs of any dimension, since this layer replaces both 1D and 2D BatchNorm."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        if self.training:
            y, moments = grouped_batch_norm(x, self.weight, self.bias, 1, self.eps, self._ranks)
            self.running_mean.lerp_(moments[0, 0], self.momentum)
            self.running_var.lerp_(moments[0, 1], self.momentum)
        else:
            y = super().forward(x)
        result: Tensor = self.act(self.drop(y))
        return result
