"""The code behind the `data scan` and `data preview` commands, and a synthetic image generator."""
