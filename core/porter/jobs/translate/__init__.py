"""`porter translate`: from a Keras model or a TensorFlow graph to a PyTorch class, proven."""
