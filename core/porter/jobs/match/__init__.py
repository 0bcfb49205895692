"""Two models and no plugin: compare them, find the key map, and write it out as a plugin."""
