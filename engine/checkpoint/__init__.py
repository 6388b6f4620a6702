"""What a run stores, and reading it back: its checkpoints and its folder."""
