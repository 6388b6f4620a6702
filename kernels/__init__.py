"""Triton kernels, each beside a reference implementation in torch. These two are public."""

from mocofast.kernels.ema import ema_update_
from mocofast.kernels.info_nce import queue_info_nce

__all__ = ["ema_update_", "queue_info_nce"]
