"""The kit that makes the plugin of an image classifier from a list of its layers."""
