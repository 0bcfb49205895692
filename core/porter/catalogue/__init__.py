"""Names to things: plugins, zoo entries, `hf://` addresses and URLs."""
