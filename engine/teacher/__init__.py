"""A run's teacher: loading it, running it over the images, and keeping its features."""
