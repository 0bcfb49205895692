"""Translators for TensorFlow's operations, whose kinds are `tf.` and the operation's name."""
