"""Known checkpoints: their entries, and the way to their weights."""
