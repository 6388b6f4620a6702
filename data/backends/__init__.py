"""The ways to turn files into cropped views, and the choice between them."""
