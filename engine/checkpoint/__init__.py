"""Writing and reading a run's checkpoints, and the layout of the folder that holds the run."""
