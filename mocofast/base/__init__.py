"""What every layer builds on: errors, messages, files, signals and limits. It imports no torch."""
