"""Grouped BatchNorm folded into the 1 x 1 convolution before it. Start at `algebra.py`."""
