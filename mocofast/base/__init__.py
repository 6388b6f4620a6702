"""Helpers that every other package uses: errors, messages, files, signals and resource limits.

Nothing in this package imports torch.
"""
