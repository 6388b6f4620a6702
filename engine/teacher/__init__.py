"""The teacher in distillation: loading it, running it over the images, caching its features."""
