"""Read a TensorFlow Lite file as a network to translate."""
