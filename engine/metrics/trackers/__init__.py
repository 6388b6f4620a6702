"""Where a run's metrics also go. `metrics.jsonl` is the record, and each tracker follows it."""
