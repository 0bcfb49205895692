"""`porter match --plugin`: write a key map that was found as a plugin package."""
