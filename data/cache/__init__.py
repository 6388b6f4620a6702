"""Keeping decoded images in memory, so that only a run's first epoch reads and decodes them."""
