"""Make a plugin for an image classifier from one list of its layers."""
