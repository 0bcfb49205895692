"""The plain Python file that is written beside ported weights."""
