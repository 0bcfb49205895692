"""Choose the way to port a file: by a plugin, or by a plugin for its backbone and translation for the rest."""
