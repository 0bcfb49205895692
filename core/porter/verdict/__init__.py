"""Decide whether two sets of arrays agree. Nothing here runs a model."""
