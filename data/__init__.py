"""Which images, in which order, with which random parameters; decoding and augmentation."""
