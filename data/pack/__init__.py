"""`data pack`: turning any source of images into indexed tar shards."""
