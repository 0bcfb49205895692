"""Find the key map between two models, and write it out as a plugin."""
