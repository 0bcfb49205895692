"""Each module tests one family of causes, and names a cause only when an experiment confirms it."""
