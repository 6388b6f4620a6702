"""Weights from a run or from elsewhere: finding, reading and recognising them."""
