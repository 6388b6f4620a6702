"""Planning a run: how long it will take on this machine, and how long it may be in a budget."""
