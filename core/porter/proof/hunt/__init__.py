"""The search for inputs on which a dormant fault wakes."""
