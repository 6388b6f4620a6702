"""Counting what a step does, and reading its kernels' machine code, with no GPU."""
