"""What a plugin writes."""
