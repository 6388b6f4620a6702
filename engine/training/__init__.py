"""Pretraining: setting up a run, its training step and its loop. Start reading at `trainer.py`."""
