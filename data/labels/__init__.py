"""What a dataset says about its images: their classes, and which of them belong together."""
