"""The classes with which a plugin declares an architecture."""
