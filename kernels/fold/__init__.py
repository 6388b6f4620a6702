"""The fold: grouped BatchNorm merged into the 1 x 1 convolution before it, during training.

BatchNorm's statistics are computed from the convolution's narrow input, so the wide tensor between
the two is never stored. Start reading at `algebra.py`.
"""
