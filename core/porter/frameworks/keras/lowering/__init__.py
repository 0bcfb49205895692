"""Convert a Keras model to a network that can be translated."""
