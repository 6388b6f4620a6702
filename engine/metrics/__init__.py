"""What a run tells its owner: rows of metrics, warnings and the report."""
