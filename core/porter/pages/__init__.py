"""Self-contained HTML pages. Everything that comes from a file or a user is escaped."""
