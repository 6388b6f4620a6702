"""The index: a dataset's records in a stored, memory-mapped form, and its cache."""
