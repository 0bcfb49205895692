"""A result as text, HTML or JUnit. What comes from a file or a user stays text."""
