"""The kit that makes the plugin of a decoder from the ways in which it differs from Llama."""
