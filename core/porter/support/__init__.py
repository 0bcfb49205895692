"""Errors, staging, hashing and progress. It knows nothing of models."""
