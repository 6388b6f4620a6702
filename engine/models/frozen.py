"""Making a frozen copy of a network for inference only, such as a teacher for distillation."""

from copy import deepcopy

import torch
from torch import Tensor, nn


def frozen_copy(
    network: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    product_dtype: torch.dtype | None = None,
) -> nn.Module:
    """Return a frozen copy of the network on `device`, in `dtype` and in eval mode.

    Tensors that need no conversion are shared with the original. Convolutions and linear layers get
    their weights in `product_dtype`, so that autocast need not round them again in every pass.
    """
    tensors = (*network.parameters(), *network.buffers())
    copy = deepcopy(network, memo={id(tensor): tensor for tensor in tensors}).eval()

    def moved(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    # `Module.to` would change the shared tensors in place, which the audit's fake ones also refuse.
    for module in copy.modules():
        is_multiplied = type(module) in (nn.Conv2d, nn.Linear)
        for name, weight in list(module.named_parameters(recurse=False)):
            values = moved(weight, product_dtype if product_dtype and is_multiplied else dtype)
            if is_multiplied and values.ndim == 4:
                values = values.contiguous(memory_format=torch.channels_last)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, moved(buffer, dtype))
    return copy
