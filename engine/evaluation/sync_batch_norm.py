"""BatchNorm over the global batch, as the paper prescribes for fine-tuning."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mocofast.engine.distributed.ranks import Ranks


def synchronize_batch_norm(model: nn.Module, ranks: Ranks) -> nn.Module:
    if ranks.size == 1:
        return model
    if ranks.device.type == "cuda":
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            replacement = _HostSyncBatchNorm(module.num_features, module.eps, module.momentum)
            replacement.load_state_dict(module.state_dict(), assign=True)
            model.set_submodule(name, replacement.train(module.training))
    return model


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _mean_over_ranks(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _mean_over_ranks(grad.contiguous())


def _mean_over_ranks(values: Tensor) -> Tensor:
    mean = values / dist.get_world_size()
    dist.all_reduce(mean)
    return mean


class _HostSyncBatchNorm(nn.BatchNorm2d):
    """torch's SyncBatchNorm refuses CPU tensors. Every rank must hold as many samples."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        wide = x.to(self.weight.dtype)
        mean = _MeanOverRanks.apply(wide.mean((0, 2, 3)))
        centred = wide - mean[:, None, None]
        variance = _MeanOverRanks.apply(centred.square().mean((0, 2, 3)))
        count = x[:, 0].numel() * dist.get_world_size()
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        y: Tensor = centred * scale[:, None, None] + self.bias[:, None, None]
        return y.to(x.dtype)
