"""Grouped BatchNorm, fused with the shortcut, the ReLU and the pool. Start at `layer.py`."""
