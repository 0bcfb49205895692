"""Explain a wrong dump: change the model's step, convention by convention, until that reproduces the dump."""
