"""Which images each step takes, and with which random parameters. It reads no file."""
