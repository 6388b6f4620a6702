"""The loader's backends, which turn image files into cropped views, and the choice among them."""
