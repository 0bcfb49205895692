"""Convert a TensorFlow graph to a network that can be translated."""
