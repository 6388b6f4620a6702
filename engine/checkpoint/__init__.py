"""What a run stores, and reading it back: checkpoints, the run folder and resume."""
