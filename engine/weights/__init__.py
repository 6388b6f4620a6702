"""Loading trained weights from a mocofast run or another program, and recognising their model."""
