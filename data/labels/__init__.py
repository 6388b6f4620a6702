"""A dataset's annotations: class labels, segmentation masks and groups of related images."""
