"""All that is known about each framework, and the loaders that are written for them."""
