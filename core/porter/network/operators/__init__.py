"""The operators that a network is made of, each with its settings, the types of its results and its meaning."""
