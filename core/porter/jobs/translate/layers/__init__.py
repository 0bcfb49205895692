"""Translators for layers, which have Keras's names and settings."""
