"""C++ versions of the crop and the colour augmentations, for views that are made on the CPU."""
