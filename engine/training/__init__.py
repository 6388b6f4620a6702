"""Assembling a run, its step and its loop. Start at `trainer.py`."""
