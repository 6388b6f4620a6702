"""Tables of images and labels: their rows, their layout, and what their columns' names mean."""
