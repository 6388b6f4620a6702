"""Triton kernels for MoCo pretraining, each with a reference implementation in torch.

Only two are public: `ema_update_`, the momentum update, and `queue_info_nce`, the loss.
"""

from mocofast.kernels.ema import ema_update_
from mocofast.kernels.info_nce import queue_info_nce

__all__ = ["ema_update_", "queue_info_nce"]
