"""Resolve names to what they stand for: plugins, zoo entries, `hf://` addresses and URLs."""
