"""Estimating how long a run will take on this machine, and fitting its length to a time budget."""
