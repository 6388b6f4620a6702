"""Counting a training step's costs, and reading its kernels' machine code, with no GPU."""
