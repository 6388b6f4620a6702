"""Sources that can only be read from start to end, or from afar. `data pack` fetches them."""
