"""Zoo entries and their references."""
