"""The `data` commands, and generated images."""
